"""What a server reports about the model behind a name."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter

from knot.errors import KnotError
from knot.runtime.storage import hash_values, write_text
from knot.teachers.cache import try_cache_write
from knot.teachers.protocol import RecordRejectedError
from knot.teachers.server.endpoint import (
    Endpoint,
    InvalidRequestError,
    OutageError,
    RefusedError,
    UnreachableError,
)
from knot.teachers.server.schema import ModelEntry


class ModelInfo(NamedTuple):
    """A served model.

    Attributes:
        name: the name to send in requests.
        software: the server's software, or the model's owner.
        window: the context window, if the server states it.
        fingerprint: identifies the weights; llama.cpp serves its one model under any name.
        modified_time: when Ollama's model last changed. Other servers report their own start
            time or the current time, which say nothing about the weights.
    """

    name: str
    software: str | None = None
    window: int | None = None
    fingerprint: str | None = None
    modified_time: int | None = None


class _StoredInfo(BaseModel):
    """`v1_modified_time` identifies the weights to which a version 1 file's answers belong."""

    info: ModelInfo
    v1_modified_time: int | None


def _parse_entry(entry: ModelEntry, name: str | None) -> ModelInfo:
    # Ollama lists `NAMESPACE/NAME:TAG` as owned by NAMESPACE, whose default is "library".
    namespaces = entry.id.split("/")[:-1] if ":" in entry.id else []
    is_ollama = entry.owned_by in ("library", "ollama", *namespaces)
    return ModelInfo(
        name or entry.id,
        "ollama" if is_ollama else entry.owned_by,
        entry.max_model_len or entry.meta.n_ctx,
        hash_values(entry.id, entry.root, entry.meta.size),
        entry.created if is_ollama else None,
    )


class ModelInfoLoader:
    """Fetches a model's description, and stores it so that a cache works without the server.

    Args:
        endpoint: the server.
        name: the model's name; None selects the server's only model.
        cache_dir: root of the cache, if there is one.
    """

    def __init__(self, endpoint: Endpoint, name: str | None, cache_dir: Path | None) -> None:
        self._endpoint, self._name, self._cache_dir = endpoint, name, cache_dir

    def fetch_info(self) -> ModelInfo:
        """Return the server's description, waiting for a server that is loading its model."""
        try:
            return self._fetch_once()
        except OutageError as error:
            if not self._name or isinstance(error, UnreachableError):
                raise
        # A chat request has more retries. It also succeeds if only the model list is broken.
        with suppress(InvalidRequestError):
            self._endpoint.send_message(self._name, "Hi", {"max_tokens": 1})
        with suppress(OutageError):
            return self._fetch_once()
        return ModelInfo(self._name)

    def fetch_or_load_info(self) -> tuple[ModelInfo, bool]:
        """Return the description and True, or during an outage the stored one and False."""
        try:
            info = self._fetch_once()
        except OutageError:
            stored = self._read_stored()
            if stored_info := stored.info if stored else self._read_v1_info():
                return stored_info, False
            info = self.fetch_info()
        self._write_info(info)
        return info, True

    def _fetch_once(self) -> ModelInfo:
        name = self._name
        try:
            entries = self._endpoint.list_models()
        except RefusedError, RecordRejectedError:  # The list may be absent, or need another key.
            if not name:
                raise
            entries = []
        is_only_model = len(entries) == 1 and (not name or entries[0].owned_by == "llamacpp")
        for entry in entries:
            if is_only_model or entry.id in (name, f"{name}:latest"):
                return self._add_modified_time(_parse_entry(entry, name))
        if not name:
            names = ", ".join(repr(entry.id[:80]) for entry in entries[:5]) or "none"
            raise KnotError(f"name a teacher.model; {self._endpoint.url} lists {names}")
        return ModelInfo(name)

    def _get_path(self, version: str) -> Path:
        assert self._cache_dir is not None
        name = f"{hash_values(self._endpoint.url, self._name)}.json"
        return self._cache_dir / "servers" / version / name

    def _read_stored(self) -> _StoredInfo | None:
        with suppress(OSError, ValueError):
            return _StoredInfo.model_validate_json(self._get_path("v2").read_bytes())
        return None

    def _read_v1_info(self) -> ModelInfo | None:
        with suppress(OSError, ValueError):
            return TypeAdapter(ModelInfo).validate_json(self._get_path("v1").read_bytes())
        return None

    def _find_v1_modified_time(self, info: ModelInfo) -> int | None:
        """Return the modification time of the model that version 1 runs used, if there were any."""
        if not self._cache_dir:
            return None
        if stored := self._read_stored():
            return stored.v1_modified_time
        with suppress(OSError):  # Every version 1 run rewrote its file.
            if info.modified_time and info.modified_time <= self._get_path("v1").stat().st_mtime:
                return info.modified_time
        return None

    def _add_modified_time(self, info: ModelInfo) -> ModelInfo:
        """Add that time to the fingerprint. Version 1 fingerprints last until the model changes."""
        if info.modified_time in (None, self._find_v1_modified_time(info)):
            return info
        return info._replace(fingerprint=hash_values(info.fingerprint, info.modified_time))

    def _write_info(self, info: ModelInfo) -> None:
        stored = _StoredInfo(info=info, v1_modified_time=self._find_v1_modified_time(info))
        if self._cache_dir and stored != self._read_stored():
            with try_cache_write(self._cache_dir, warn=False):
                write_text(self._get_path("v2"), stored.model_dump_json())
