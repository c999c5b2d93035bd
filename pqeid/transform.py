"""The Möbius transform and its inverse (Eqs. 3-4)."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from pqeid.tables import Coalition, Floats, as_table

_STEP_SIZE = 1 << 4
_MAX_DENSE_SIZE = 1 << 6
_BLAS_SIZE = 1 << 12
_BLOCK_SIZE = 1 << 16


def mobius(values: ArrayLike) -> Floats:
    """Return the dividend of every coalition (Eq. 3).

    Args:
        values: [2**m]; bit i of the index is set when unit i is in the coalition.

    Returns:
        [2**m] float64, with the same indexing. Entry 0 is ``values[0]``. No other entry depends
        on that baseline, so raw scores and the contrastive game of Eq. 2 agree.
    """
    return compute_subset_sums(as_table(values), -1)


def inverse_mobius(dividends: ArrayLike) -> Floats:
    """Return the game [2**m] for the table ``dividends`` [2**m] (Eq. 4)."""
    return compute_subset_sums(as_table(dividends), 1)


def compute_subset_sums(table: Floats, sign: int) -> Floats:
    """Return, for every T, the sum over S within T of ``sign**(|T| - |S|) * table[S]``."""
    if len(table) <= _MAX_DENSE_SIZE:
        sums: Floats = _build_kernel(len(table), sign).dot(table)
        return sums
    # The usual butterfly is slow on the low bits, where NumPy's inner loops are short. There
    # BLAS transforms four bits at a time. Each block is finished while it is in the CPU cache.
    out = np.empty(len(table))
    for start in range(0, len(table), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        _apply_low_bit_kernels(table[block], out[block], sign)
        _apply_butterflies(out[block], _BLAS_SIZE, sign)
    _apply_butterflies(out, _BLOCK_SIZE, sign)
    return out


def compute_truncated_subset_sums(
    values: Mapping[Coalition, float], sign: int
) -> dict[Coalition, float]:
    """Return :func:`compute_subset_sums` over a downward-closed set of sorted coalitions."""
    sums = dict(values)
    steps = defaultdict(list)
    for coalition in sums:
        for index, unit in enumerate(coalition):
            steps[unit].append((coalition, coalition[:index] + coalition[index + 1 :]))
    for pairs in steps.values():
        for coalition, subset in pairs:
            sums[coalition] += sign * sums[subset]
    return sums


def _apply_low_bit_kernels(block: Floats, out: Floats, sign: int) -> None:
    size, stride = min(len(block), _BLAS_SIZE), _STEP_SIZE
    block = block.reshape(-1, stride).dot(_build_kernel(stride, sign).T)
    while stride * _STEP_SIZE < size:
        block = np.matmul(_build_kernel(_STEP_SIZE, sign), block.reshape(-1, _STEP_SIZE, stride))
        stride *= _STEP_SIZE
    shape = (-1, size // stride, stride)
    np.matmul(_build_kernel(size // stride, sign), block.reshape(shape), out=out.reshape(shape))


def _apply_butterflies(table: Floats, stride: int, sign: int) -> None:
    """Transform ``table`` in place along the index bits of value ``stride`` and above."""
    combine = np.add if sign > 0 else np.subtract
    while stride < len(table):
        halves = table.reshape(-1, 2, stride)
        upper_half = halves[:, 1]
        combine(upper_half, halves[:, 0], out=upper_half)
        stride *= 2


@cache
def _build_kernel(size: int, sign: int) -> Floats:
    """Return the transform of a table of length ``size`` as a matrix [size, size]."""
    if size == 1:
        return np.ones((1, 1))
    return np.kron([[1, 0], [sign, 1]], _build_kernel(size // 2, sign)).astype(np.float64)
