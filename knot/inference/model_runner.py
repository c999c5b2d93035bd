"""The forward pass of a Llama-style decoder with tree attention over a `KVCache`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from knot.inference.kv_cache import KVCache, SlotLayout, is_visible
from knot.inference.linear import apply_linear, to_linear_layout
from knot.inference.prefix_tree import BoolArray, IntArray
from knot.inference.transfer import is_asynchronous, upload_array

# `ModelRunner` reimplements these architectures. Any other would give wrong logits silently.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# The fused CUDA attention kernel copies a mask whose row stride is not a multiple of this.
_MASK_ALIGNMENT = 16


class _AttentionInput(NamedTuple):
    """The input of one attention call. `bias` is additive, [queries * group size, keys]."""

    key_slots: Tensor
    bias: Tensor


def get_sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's attention window, or None for full attention."""
    window = getattr(config, "sliding_window", None)
    if config.model_type == "llama":
        window = None
    elif config.model_type not in ("mistral", "mixtral", "qwen3_moe"):
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window] * int(config.num_hidden_layers)


def _apply_rotary_embedding(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to `states` [tokens, heads, head_dim]."""
    half = states.shape[-1] // 2
    rotated = states * cos
    rotated[..., :half].addcmul_(states[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(states[..., :half], sin[..., half:])
    return rotated


def _project_heads(attention: Any, name: str, states: Tensor) -> Tensor:
    """Return the queries (`name` "q") or keys ("k") as [tokens, heads, head_dim], before RoPE."""
    projected = apply_linear(getattr(attention, f"{name}_proj"), states)
    heads: Tensor = projected.unflatten(1, (-1, attention.head_dim))
    if (norm := getattr(attention, f"{name}_norm", None)) is not None:
        heads = norm(heads)
    return heads


def _apply_mlp(mlp: Any, states: Tensor) -> Tensor:
    gate = mlp.act_fn(apply_linear(mlp.gate_proj, states))
    return apply_linear(mlp.down_proj, gate.mul_(apply_linear(mlp.up_proj, states)))


def _select_queries(blocks: Sequence[IntArray], selected: BoolArray) -> list[IntArray]:
    """Return the slots for which `selected` [tokens] is True, in blocks of the same size."""
    slots, block_size = np.concatenate(blocks)[selected], max(map(len, blocks))
    return np.split(slots, range(block_size, len(slots), block_size))


class ModelRunner:
    """A `Runner` with one masked attention call for each block of tokens. It only reads the model.

    Args:
        model: a causal language model of one of `MODEL_TYPES`.
    """

    is_thread_safe = True
    state_slot_count = 0

    def __init__(self, model: Any) -> None:
        self.model = model
        self._decoder = model.model
        self._windows = get_sliding_windows(model.config)
        # The number of query heads for each KV head (grouped-query attention).
        self._group_size: int = model.config.num_attention_heads // model.config.num_key_value_heads

    def create_cache(self, layout: SlotLayout) -> KVCache:
        return KVCache(self.model, layout)

    def compute_logits(self, states: Tensor) -> Tensor:
        return apply_linear(self.model.lm_head, states)

    def _prepare_attention(
        self, kv_cache: KVCache, query_slots: IntArray, window: int | None
    ) -> _AttentionInput:
        layout, device = kv_cache.layout, kv_cache.device
        queries: Any = layout.get_query_attributes(query_slots, window)
        key_slots, unmasked_count = layout.find_keys(queries)
        keys: Any = layout.attributes[:, key_slots[unmasked_count:]]
        if is_asynchronous(device):  # On a CPU, NumPy builds these small masks faster.
            queries, keys = upload_array(queries, device), upload_array(keys, device)
        is_masked = torch.as_tensor(~is_visible(queries[:, :, None, None], keys), device=device)
        key_count = len(key_slots)
        row_stride = key_count + -key_count % _MASK_ALIGNMENT
        bias = kv_cache.layers[0].new_zeros(len(query_slots), self._group_size, row_stride)
        bias[..., unmasked_count:key_count].masked_fill_(is_masked, -np.inf)
        return _AttentionInput(upload_array(key_slots, device), bias[..., :key_count].flatten(0, 1))

    def _compute_attention(
        self,
        kv_cache: KVCache,
        layer_index: int,
        queries: Tensor,
        inputs: Sequence[_AttentionInput],
    ) -> Tensor:
        """Map `queries` [tokens, heads, head_dim] to outputs [tokens, heads * head_dim]."""
        # The query heads of a group become extra query rows, so that no KV head is repeated.
        token_count, _, head_dim = queries.shape
        grouped = queries.flatten(1).contiguous().view(token_count, -1, self._group_size, head_dim)
        rows = grouped.transpose(0, 1).flatten(1, 2)[None]
        block_queries = rows.split([len(bias) for _, bias in inputs], 2)
        outputs = []
        for query, (key_slots, bias) in zip(block_queries, inputs, strict=True):
            keys, values = kv_cache.gather_slots(layer_index, key_slots)
            output = scaled_dot_product_attention(query, keys, values, bias)[0]
            outputs.append(output.unflatten(1, (-1, self._group_size)).transpose(0, 1))
        return torch.cat(outputs).flatten(1)

    def _embed_tokens(self, token_ids: IntArray, positions: NDArray[np.int32]) -> list[Tensor]:
        """Return the token embeddings, and the RoPE cosines and sines of `positions`."""
        states = self._decoder.embed_tokens(upload_array(token_ids, self.model.device))
        position_ids = upload_array(positions, states.device)[None]
        cos, sin = self._decoder.rotary_emb(states, position_ids)
        return [to_linear_layout(t) for t in (states, cos[0, :, None], sin[0, :, None])]

    def run_forward(
        self,
        token_ids: IntArray,
        blocks: Sequence[IntArray],
        output_mask: BoolArray,
        kv_cache: KVCache,
        sync_layer: Callable[[], None] | None = None,
    ) -> Tensor:
        slots = np.concatenate(blocks)
        slot_mapping = upload_array(slots, kv_cache.device)
        states, cos, sin = self._embed_tokens(token_ids, kv_cache.layout.positions[slots])
        inputs: dict[int | None, list[_AttentionInput]] = {}
        layers = self._decoder.layers
        for index, (layer, window) in enumerate(zip(layers, self._windows, strict=True)):
            attention, normed = layer.self_attn, layer.input_layernorm(states)
            keys = _apply_rotary_embedding(_project_heads(attention, "k", normed), cos, sin)
            values = apply_linear(attention.v_proj, normed)
            kv_cache.write_slots(index, slot_mapping, keys.flatten(1), values)
            if sync_layer:
                sync_layer()
            if index == len(layers) - 1:
                # The other tokens need only their keys and values from the last layer.
                rows = upload_array(np.flatnonzero(output_mask), kv_cache.device)
                states, normed, cos, sin = (t[rows] for t in (states, normed, cos, sin))
                if not len(rows):
                    break
                if not output_mask.all():
                    blocks, inputs = _select_queries(blocks, output_mask), {}
            if window not in inputs:
                inputs[window] = [self._prepare_attention(kv_cache, b, window) for b in blocks]
            queries = _apply_rotary_embedding(_project_heads(attention, "q", normed), cos, sin)
            attended = self._compute_attention(kv_cache, index, queries, inputs[window])
            states += apply_linear(attention.o_proj, attended)
            states += _apply_mlp(layer.mlp, layer.post_attention_layernorm(states))
        final_states: Tensor = self._decoder.norm(states)
        return final_states
