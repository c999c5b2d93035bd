"""Qwen3.5's linear attention over a prefix tree.

A recurrent layer ignores attention masks, so each unbranched segment of the tree is run as a batch
row that starts from its parent's final state. The projections still run once on the packed tokens.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

# Its functions call flash-linear-attention and causal-conv1d where those are installed.
lazy from transformers.models.qwen3_5 import modeling_qwen3_5

from knot.inference.prefix_tree import IntArray
from knot.inference.transfer import upload_array
from knot.runtime.hub import batch_by_length

_ROOT = -1


class _SegmentBatch(NamedTuple):
    """Segments that do not depend on each other.

    Attributes:
        token_indices: [segments, max length], into the pass; padded with the pass's length.
        lengths: [segments].
        sources: [segments], the index of each initial state.
        targets: [segments], the index of each final state.
    """

    token_indices: Tensor
    lengths: Tensor
    sources: Tensor
    targets: Tensor


def _create_states(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the convolution state and the recurrent state of an empty sequence, as one row."""
    weight, shape = layer.conv1d.weight, (layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    conv_state = weight.new_zeros(1, layer.conv_kernel_size - 1, layer.conv_dim)
    return conv_state, weight.new_zeros(1, *shape, dtype=torch.float32)


def compute_state_bytes(model: Any) -> int:
    """Return the size of one sequence's states, which is 0 for a model without linear attention."""
    layers = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
    return sum(state.nbytes for layer in layers for state in _create_states(layer))


def _run_segments(
    layer: Any, batch: _SegmentBatch, inputs: list[Tensor], states: list[Tensor]
) -> Tensor:
    """Write the final states of `batch` to `states`, and return its padded outputs."""
    projections, decay, beta = (each[batch.token_indices] for each in inputs)
    conv_states, recurrent_states = states
    history_length, length = conv_states.shape[1], projections.shape[1]
    projections = torch.cat([conv_states[batch.sources], projections], 1)
    history = batch.lengths[:, None] + torch.arange(history_length, device=projections.device)
    conv_states[batch.targets] = projections.take_along_dim(history[..., None], 1)
    convolved = modeling_qwen3_5.causal_conv1d_fn(
        projections.mT, layer.conv1d.weight[:, 0], layer.conv1d.bias, activation=layer.activation
    ).mT[:, history_length:]
    query, key, value = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    apply_delta_rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    if length == 1:
        apply_delta_rule = modeling_qwen3_5.torch_recurrent_gated_delta_rule
    outputs: Tensor
    outputs, recurrent_states[batch.targets] = apply_delta_rule(
        query.unflatten(-1, (-1, layer.head_k_dim)),
        key.unflatten(-1, (-1, layer.head_k_dim)),
        value.unflatten(-1, (-1, layer.head_v_dim)),
        g=decay,
        beta=beta,
        initial_state=recurrent_states[batch.sources],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs


class RecurrentCache:
    """The states after each slot that has children still to run.

    Args:
        paths: the slots of each sequence.
        slot_count: the number of slots.
        device: the model's device.
    """

    def __init__(self, paths: list[IntArray], slot_count: int, device: torch.device) -> None:
        self._device = device
        self._parents = np.full(slot_count, _ROOT)
        for path in paths:
            self._parents[path[1:]] = path[:-1]
        self._child_counts = np.bincount(self._parents + 1, minlength=slot_count + 1)[1:]
        self._pending_counts = self._child_counts.copy()
        self._stored_slots = [_ROOT]
        self._states: dict[int, tuple[Tensor, ...]] = {}

    def plan_pass(self, slots: IntArray) -> None:
        """Split the `slots` of the next forward pass into batches of segments."""
        parents = self._parents[slots]
        np.subtract.at(self._pending_counts, parents[parents != _ROOT], 1)
        is_continued = (parents[1:] == slots[:-1]) & (self._child_counts[slots[:-1]] == 1)
        starts = np.flatnonzero(np.append(True, ~is_continued))
        lengths = np.diff(starts, append=len(slots))
        # The stored states come first, followed by the final state of each segment.
        state_slots = [*self._stored_slots, *slots[starts + lengths - 1].tolist()]
        state_indices = {slot: index for index, slot in enumerate(state_slots)}
        sources = np.array([state_indices[slot] for slot in parents[starts].tolist()])
        depths, levels = [0] * len(self._stored_slots), defaultdict(list)
        for segment, source in enumerate(sources):
            depths.append(depths[source] + 1)
            levels[depths[-1]].append(segment)
        self._batches = []
        for level in map(np.array, levels.values()):
            for rows in batch_by_length(lengths[level].tolist(), len(slots)):
                batch, offsets = level[rows], np.arange(lengths[level[rows[0]]])
                is_token = offsets < lengths[batch, None]
                token_indices = np.where(is_token, starts[batch, None] + offsets, len(slots))
                targets = batch + len(self._stored_slots)
                arrays = token_indices, lengths[batch], sources[batch], targets
                self._batches.append(
                    _SegmentBatch(*(upload_array(a, self._device) for a in arrays))
                )
        self._segment_count = len(starts)
        self._stored_slots = [s for s in state_slots if s == _ROOT or self._pending_counts[s]]
        kept_indices = np.array([state_indices[slot] for slot in self._stored_slots])
        self._kept_indices = upload_array(kept_indices, self._device)

    def run_layer(self, layer: Any, hidden_states: Tensor) -> Tensor:
        """Return the [tokens, width] output of the `GatedDeltaNet` `layer` in the planned pass."""
        rate = softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
        decay = -layer.A_log.float().exp() * rate
        beta = layer.in_proj_b(hidden_states).sigmoid()
        # Padding reads an added row, whose `decay` and `beta` of 0 leave the state unchanged.
        inputs = [pad(t, (0, 0, 0, 1)) for t in (layer.in_proj_qkv(hidden_states), decay, beta)]
        states = [
            torch.cat([stored, stored.new_empty(self._segment_count, *stored.shape[1:])])
            for stored in self._states.pop(layer.layer_idx, None) or _create_states(layer)
        ]
        outputs = inputs[0].new_empty(len(inputs[0]), layer.num_v_heads, layer.head_v_dim)
        for batch in self._batches:
            outputs[batch.token_indices] = _run_segments(layer, batch, inputs, states)
        self._states[layer.layer_idx] = tuple(each[self._kept_indices] for each in states)
        gate = layer.in_proj_z(hidden_states).view(-1, layer.head_v_dim)
        normed = layer.norm(outputs[:-1].flatten(0, 1), gate)
        result: Tensor = layer.out_proj(normed.view(len(hidden_states), -1))
        return result


class TreeLinearAttention(nn.Module):
    """Replaces the `GatedDeltaNet` `layer` in a model that is called with `tree_cache`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states: Tensor, *, tree_cache: Any, **_: Any) -> Tensor:
        recurrent_cache: RecurrentCache = tree_cache.recurrent_cache
        return recurrent_cache.run_layer(self.layer, hidden_states[0])[None]
