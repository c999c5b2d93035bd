"""Large packed passes through the model's own layers, with one FlexAttention call in each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad, rms_norm
from transformers import AttentionInterface

from knot.errors import KnotError, summarize_error
from knot.inference import model_runner
from knot.inference.block_mask import build_block_mask, get_padded_length
from knot.inference.kv_cache import KVCache, SlotLayout, compute_slot_bytes
from knot.inference.prefix_tree import BoolArray, IntArray
from knot.inference.recurrence import RecurrentCache, TreeLinearAttention, compute_state_bytes
from knot.inference.transfer import upload_array
from knot.runtime.hub import copy_with_shared_weights

# These pass keyword arguments on to their attention function. The tests cover each one.
MODEL_TYPES = (
    *model_runner.MODEL_TYPES,
    *("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
)
_IMPLEMENTATION_NAME = "knot_tree"
# The smallest head that the CUDA kernel accepts.
_MIN_HEAD_DIM = 16
# Each model shape and dtype in a process is one compilation, and torch's default allows eight.
_MAX_COMPILATIONS = 64


@cache
def get_attention_kernel(device: torch.device) -> Callable[..., Any]:
    """Return `flex_attention`. For a GPU it is compiled at its first call, for all lengths."""
    if device.type != "cuda":  # torch 2.16 generates invalid C++ for masks of dynamic length.
        return flex_attention
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


@contextmanager
def _allow_compilation() -> Iterator[None]:
    try:
        with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILATIONS):
            yield
    except torch._dynamo.exc.TorchDynamoException as error:
        raise KnotError(
            f"cannot compile FlexAttention: {summarize_error(error)}; use teacher.attention=sdpa"
        ) from None


class _FusedRMSNorm(nn.Module):
    """Replaces a Llama-style RMSNorm, which runs eight kernels, with one."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self._epsilon = norm.weight, norm.variance_epsilon

    def forward(self, states: Tensor) -> Tensor:
        return rms_norm(states, self.weight.shape, self.weight, self._epsilon)


class _FlexCache(KVCache):
    """A `KVCache` in whole blocks, with the masks of the current pass."""

    def __init__(self, model: Any, layout: SlotLayout) -> None:
        slot_count = len(layout.positions)
        # No sequence contains a padding slot, because its stop row is 0.
        padding = (0, 0), (0, get_padded_length(slot_count) - slot_count)
        super().__init__(model, layout._replace(attributes=np.pad(layout.attributes, padding)))
        for layer in self.layers.values():
            layer.zero_()  # A masked value still reaches the output if it is NaN.
        self._keys = upload_array(self.layout.attributes, self.device)
        config = model.config
        self._windows = model_runner.get_sliding_windows(config)
        self._group_size: int = config.num_attention_heads // config.num_key_value_heads

    @cached_property
    def recurrent_cache(self) -> RecurrentCache:
        return RecurrentCache(self.layout.paths, len(self.layout.positions), self.device)

    def plan_pass(self, slots: IntArray) -> None:
        """Prepare for a forward pass over the tokens of `slots`."""
        self._slots = upload_array(slots, self.device)
        self._masks = {window: self._build_mask(slots, window) for window in set(self._windows)}
        if len(self.layers) < len(self._windows):
            self.recurrent_cache.plan_pass(slots)

    def _build_mask(self, slots: IntArray, window: int | None) -> BlockMask:
        rows = slots.repeat(self._group_size)
        rows = np.pad(rows, (0, get_padded_length(len(rows)) - len(rows)), "edge")
        queries = np.ascontiguousarray(self.layout.get_query_attributes(rows, window))
        return build_block_mask(upload_array(queries, self.device), self._keys)

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Store the new keys and values, and map [1, heads, tokens, dim] to [1, tokens, ...]."""
        layer, mask = self.layers[layer_index], self._masks[self._windows[layer_index]]
        layer[self._slots] = torch.cat([key, value]).permute(2, 0, 1, 3)
        keys, values = layer.permute(1, 2, 0, 3)[:, None]
        # The query heads of a group become consecutive rows. A block then holds fewer sequences,
        # and so reads fewer keys.
        rows = query.unflatten(1, (-1, self._group_size)).transpose(2, 3).flatten(2, 3)
        row_count, head_dim = rows.shape[2:]
        dim_padding = max(0, _MIN_HEAD_DIM - head_dim)
        rows = pad(rows, (0, dim_padding, 0, mask.shape[-2] - row_count)).contiguous()
        if dim_padding:
            keys, values = pad(keys, (0, dim_padding)), pad(values, (0, dim_padding))
        attend = get_attention_kernel(self.device)
        output: Tensor = attend(rows, keys, values, block_mask=mask, scale=scale)
        output = output[:, :, :row_count, :head_dim].unflatten(2, (-1, self._group_size))
        return output.transpose(1, 2).flatten(2, 3)


def _run_attention(
    module: Any, *inputs: Tensor, scaling: float, tree_cache: _FlexCache, **_: Any
) -> tuple[Tensor, None]:
    query, key, value, _mask = inputs
    return tree_cache.compute_attention(module.layer_idx, query, key, value, scaling), None


def _replace_layers(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            if name == "linear_attn":
                parent.add_module(name, TreeLinearAttention(module))
            elif type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
                parent.add_module(name, _FusedRMSNorm(module))


class FlexRunner:
    """A `Runner` for a GPU. On a CPU it gives the same results, with a slow dense kernel.

    Args:
        model: a causal language model of one of `MODEL_TYPES`, which may have an adapter or a
            quantizer. It is not modified.
    """

    is_thread_safe = False

    def __init__(self, model: Any) -> None:
        self.state_slot_count = -(-compute_state_bytes(model) // compute_slot_bytes(model))
        AttentionInterface.register(_IMPLEMENTATION_NAME, _run_attention)
        self._model = copy_with_shared_weights(model)
        self._model.config._attn_implementation = _IMPLEMENTATION_NAME
        _replace_layers(self._model)

    def create_cache(self, layout: SlotLayout) -> KVCache:
        return _FlexCache(self._model, layout)

    def compute_logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._model.lm_head(states)
        return logits

    def run_forward(
        self,
        token_ids: IntArray,
        blocks: Sequence[IntArray],
        output_mask: BoolArray,
        kv_cache: Any,
        sync_layer: Callable[[], None] | None = None,
    ) -> Tensor:
        slots, device = np.concatenate(blocks), kv_cache.device
        kv_cache.plan_pass(slots)
        with _allow_compilation():
            states: Tensor = self._model.model(
                input_ids=upload_array(token_ids, device)[None],
                position_ids=upload_array(kv_cache.layout.positions[slots], device)[None],
                use_cache=False,
                tree_cache=kv_cache,
            ).last_hidden_state
        return states[0, upload_array(np.flatnonzero(output_mask), device)]
