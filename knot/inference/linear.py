"""Linear layers with the kernel and operand order that are fastest on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from knot.runtime.hub import copy_with_shared_weights

# BLAS is faster when the token count is a multiple of its tile size, even after padding.
_TILE_TOKENS = 16
_MAX_PADDED_TOKENS = 8 * _TILE_TOKENS
_SMALL_BATCH_TOKENS = 4
# Above this token count, making the BLAS output row-major costs what the operand order saves.
_MAX_TRANSPOSED_TOKENS = 256
# On AMD CPUs, torch's BLAS uses 256-bit vectors and oneDNN uses 512-bit vectors.
_HAS_AVX512_ONEDNN = (
    "AVX512" in torch.backends.cpu.get_cpu_capability() and torch.backends.mkldnn.is_available()
)


def _is_full_precision_cpu(states: Tensor) -> bool:
    """Exclude 16-bit dtypes, which torch already dispatches to oneDNN."""
    return states.device.type == "cpu" and states.dtype.itemsize > 2


def _should_use_onednn(states: Tensor) -> bool:
    return (
        _HAS_AVX512_ONEDNN and states.dtype == torch.float32 and len(states) > _SMALL_BATCH_TOKENS
    )


def apply_linear(linear: nn.Linear, states: Tensor) -> Tensor:
    """Return `linear(states)`. The result is column-major when BLAS computes it.

    BLAS repacks its right operand on every call. With the weight as the left operand, it repacks
    the activations, which are much smaller.

    Args:
        linear: a frozen linear layer.
        states: [tokens, in_features].
    """
    if not _is_full_precision_cpu(states):
        return nn.functional.linear(states, linear.weight, linear.bias)
    if _should_use_onednn(states):
        packed = states.contiguous().to_mkldnn()
        return nn.functional.linear(packed, linear.weight, linear.bias).to_dense()
    token_count = len(states)
    if token_count <= _SMALL_BATCH_TOKENS:
        states = states.contiguous()
    elif token_count % _TILE_TOKENS and token_count < _MAX_PADDED_TOKENS:
        states = nn.functional.pad(states.T, (0, -token_count % _TILE_TOKENS)).T
    product = torch.mm(linear.weight, states.T)[:, :token_count].T
    return product if linear.bias is None else product.add_(linear.bias)


def to_linear_layout(states: Tensor) -> Tensor:
    """Return `states` [tokens, ...] in the memory layout of the outputs of `apply_linear`.

    Elementwise operations between the two then need no transposition.
    """
    if not _is_full_precision_cpu(states) or _should_use_onednn(states):
        return states
    return states.transpose(0, -1).contiguous().transpose(0, -1)


class _OptimizedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        states = input.reshape(-1, self.in_features)
        if not (0 < len(states) <= _MAX_TRANSPOSED_TOKENS or _should_use_onednn(states)):
            return super().forward(input)
        return apply_linear(self, states).contiguous().view(*input.shape[:-1], self.out_features)


def optimize_linear_layers(model: nn.Module) -> Any:
    """Return a copy of `model` whose CPU linear layers use `apply_linear` where that is faster.

    Args:
        model: a frozen model. It is not modified, and the copy shares its weights.
    """
    optimized = copy_with_shared_weights(model)
    for module in optimized.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu":
            module.__class__ = _OptimizedLinear
    return optimized
