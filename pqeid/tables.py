"""Games stored as tables: ``values[mask]``, where bit i set means unit i is in the coalition."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import psutil

Floats = NDArray[np.float64]
Coalition = tuple[int, ...]

_UNCHECKED_BYTES = 1 << 24
_FLOAT64 = np.dtype(np.float64)


def as_table(values: ArrayLike) -> Floats:
    """Return ``values`` as a validated float64 table [2**units], copying only if necessary."""
    table = np.asarray(values)
    size = table.size
    if table.ndim != 1:
        raise ValueError(f"a game table must have one dimension, got shape {table.shape}")
    if size & (size - 1) or not size:
        raise ValueError(f"a game table's length must be a power of two, got {size}")
    if 16 * size > _UNCHECKED_BYTES:
        require_memory(16 * size, f"a game of {count_units(table)} units")
    if table.dtype is not _FLOAT64:
        if table.dtype.kind not in "fiub":
            raise TypeError(f"a game table must contain real numbers, got dtype {table.dtype}")
        table = table.astype(np.float64)
    require_finite(table, "values")
    return table


def count_units(table: Floats) -> int:
    """Return m for a table of length 2**m."""
    return len(table).bit_length() - 1


def compute_coalition_sizes(unit_count: int) -> NDArray[np.uint8]:
    """Return [2**unit_count]: the number of units in each coalition."""
    sizes = np.zeros(1 << unit_count, dtype=np.uint8)
    for unit in range(unit_count):
        np.add(sizes[: 1 << unit], 1, out=sizes[1 << unit : 2 << unit])
    return sizes


def to_mask(coalition: Iterable[int]) -> int:
    """Return the table index of a coalition."""
    return sum(1 << unit for unit in coalition)


def require_finite(values: Floats, name: str) -> None:
    """Raise ``ValueError`` for NaN, infinity, or values whose sums could overflow."""
    # The norm tests every entry in one pass. NumPy's call overhead dominates short arrays.
    norm = math.hypot(*values.tolist()) if len(values) <= 16 else math.sqrt(np.vdot(values, values))
    if not norm < 1e150:
        largest_index = int(np.abs(values).argmax())
        raise ValueError(
            f"{name}[{largest_index}] is {values[largest_index]}; scores must be finite and bounded"
        )


def require_memory(byte_count: int, description: str) -> None:
    """Raise ``MemoryError`` if fewer than ``byte_count`` bytes are available."""
    if byte_count <= _UNCHECKED_BYTES:
        return
    available = psutil.virtual_memory().available
    if byte_count > available:
        raise MemoryError(
            f"{description} needs {format_count(byte_count >> 20)} MiB and "
            f"{available >> 20:,} MiB are free; use fewer units or a lower max_order"
        )


def require_count(value: int, name: str, minimum: int = 0) -> None:
    """Raise ``ValueError`` unless ``value`` is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def format_count(count: int) -> str:
    """Format a count that may have hundreds of digits."""
    return f"{count:,}" if count < 10**15 else f"about 10^{math.log10(count):.0f}"
