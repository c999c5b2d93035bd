"""The on-disk cache of encoder outputs: one safetensors file for each record."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from knot.runtime.storage import write_bytes

log = logging.getLogger(__name__)

EMBEDDINGS_FORMAT = 1
_CHECKSUM_KEY = "xxh3_128"


def _compute_checksum(key: str, tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(key.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


class EmbeddingCache:
    """Stores float32 tensors by key. A corrupt entry is a cache miss, and a failed write a warning.

    Args:
        cache_dir: the root of Knot's caches.
        encoder_hash: identifies the weights and settings that produce the tensors.
    """

    def __init__(self, cache_dir: Path, encoder_hash: str) -> None:
        self._directory = cache_dir / f"embeddings/v{EMBEDDINGS_FORMAT}" / encoder_hash
        self._has_write_failed = False

    def _get_path(self, key: str) -> Path:
        return self._directory / key[:2] / f"{key}.safetensors"

    def load_tensors(
        self, key: str, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Tensor] | None:
        """Return the entry for `key`, or None unless it is intact and has exactly `shapes`."""
        path = self._get_path(key)
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)  # Optional in this format.
        except OSError:
            return None
        except SafetensorError:
            tensors, checksum = {}, None
        if (
            {name: tuple(tensor.shape) for name, tensor in tensors.items()} == shapes
            and all(t.dtype == torch.float32 and t.isfinite().all() for t in tensors.values())
            and checksum in (None, _compute_checksum(key, tensors))
        ):
            return tensors
        log.warning("Recomputing the corrupt embedding cache file %s", path)
        return None

    def save_tensors(self, key: str, tensors: dict[str, Tensor]) -> None:
        """Write the entry for `key` atomically, with a checksum."""
        content = save(tensors, {_CHECKSUM_KEY: _compute_checksum(key, tensors)})
        try:
            write_bytes(self._get_path(key), content)
        except OSError as error:
            if not self._has_write_failed:
                log.warning("Cannot cache embeddings in %s: %s", self._directory, error.strerror)
            self._has_write_failed = True
