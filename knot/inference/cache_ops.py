"""Row operations on transformers caches with attention layers and recurrent layers."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache, DynamicLayer

_RECURRENT_STATE_NAMES = ("conv_states", "recurrent_states")

_CombineFunction = Callable[[list[Tensor]], Tensor]


def create_cache(config: Any) -> Cache:
    """Return an empty cache whose sliding-window layers keep all keys, so rows can be padded."""
    layers = DynamicCache(config=config).layers
    return Cache([DynamicLayer() if isinstance(layer, DynamicLayer) else layer for layer in layers])


def _merge_caches(
    caches: Sequence[Cache], combine_kv: _CombineFunction, combine_recurrent: _CombineFunction
) -> Cache:
    """Return a cache in which each tensor combines the corresponding tensors of `caches`."""
    combined_layers = []
    layers: Sequence[Any]
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        combined = copy(layers[0])
        if isinstance(combined, DynamicLayer):
            combined.keys = combine_kv([layer.keys for layer in layers])
            combined.values = combine_kv([layer.values for layer in layers])
        else:
            for name in _RECURRENT_STATE_NAMES:
                states = [getattr(layer, name)[0] for layer in layers]
                setattr(combined, name, {0: combine_recurrent(states)})
            combined.cumulative_length_linear = combined.cumulative_length_linear.clone()
        combined_layers.append(combined)
    return Cache(combined_layers)


def concatenate_caches(caches: Sequence[Cache], length: int) -> Cache:
    """Return a batch of copies of the single-row `caches`, left-padded to `length` tokens."""

    def pad_and_concatenate(tensors: list[Tensor]) -> Tensor:
        return torch.cat([pad(tensor, (0, 0, length - tensor.shape[2], 0)) for tensor in tensors])

    return _merge_caches(caches, pad_and_concatenate, torch.cat)


def copy_cache_row(cache: Cache, row: int, length: int) -> Cache:
    """Return a single-row cache with a copy of the last `length` tokens of `row`."""
    return _merge_caches(
        [cache],
        lambda tensors: tensors[0][row, None, :, -length:].clone(),
        lambda tensors: tensors[0][row, None].clone(),
    )


def measure_cache_bytes(cache: Cache) -> tuple[int, int]:
    """Return the size in bytes of the keys and values, and of the recurrent states."""
    kv_bytes = recurrent_bytes = 0
    layer: Any
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            kv_bytes += 2 * getattr(layer.keys, "nbytes", 0)
        else:
            recurrent_bytes += sum(getattr(layer, n)[0].nbytes for n in _RECURRENT_STATE_NAMES)
    return kv_bytes, recurrent_bytes
