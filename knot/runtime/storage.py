"""Paths, fingerprints and atomic writes."""

import hashlib
import json
import os
import random
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from typing import Any

import xxhash

PathLike = str | os.PathLike[str]


def get_package_directory(name: str) -> Path:
    """Locate `conf` or `data`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested options under their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten_mapping(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def hash_values(*parts: Any) -> str:
    """Fingerprint JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def hash_files(paths: Iterable[Path]) -> str:
    """Fingerprint the contents of files, whatever their names."""
    contents = []
    for path in paths:
        with path.open("rb") as file:
            contents.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return hash_values(contents)


def create_rng(*parts: Any) -> random.Random:
    """Return a generator that is seeded by `parts` and independent of any global state."""
    return random.Random(hash_values(*parts))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield temporary_path
        # Another run may have created the same directory in the meantime.
        if not (temporary_path.is_dir() and path.is_dir() and any(path.iterdir())):
            temporary_path.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or str(temporary_path) in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        rmtree(path)
    path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of a killed process. No other process may write to `directory`."""
    for temporary_path in directory.glob(f".{'[0-9a-f]' * 32}.draft"):
        _remove_path(temporary_path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write atomically. A full disk raises `OSError`, unlike in some libraries' own writers."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
