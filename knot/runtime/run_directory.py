"""Run directories: ownership by one config, locking, and resuming from completed files."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from knot.errors import KnotError, check_format_version
from knot.runtime.distributed import DistributedContext
from knot.runtime.storage import (
    flatten_mapping,
    hash_values,
    read_json,
    remove_temporary_files,
    write_json,
)

log = logging.getLogger(__name__)

RUN_FORMAT = 1
DEFAULT_PARENT_DIRECTORY = "runs"
_MANIFEST = ".knot-run.json"
_RESULT_FILES = (
    "labels.jsonl",
    "checkpoints",
    "model",
    "metrics.json",
    "report.html",
    "oracle.jsonl",
    "live.jsonl",
    "audit.jsonl",
    "audit.html",
)
_ADVICE = "choose another output_dir"


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """How a job was started. None of this affects its results.

    Attributes:
        sweep_name: the sweep that the job belongs to. Each of its jobs gets a subdirectory.
        working_directory: the base of relative paths. A user's function may call `chdir`.
    """

    distributed_context: DistributedContext = field(default_factory=DistributedContext)
    sweep_name: str | None = None
    working_directory: Path = field(default_factory=Path.cwd)


@dataclass(frozen=True)
class RunDirectory:
    """A directory whose files are written atomically, so a file that exists is complete.

    All ranks call each method. Rank 0 decides, since a shared file system may lag on other nodes.
    """

    path: Path
    distributed_context: DistributedContext

    def has_file(self, name: str) -> bool:
        return self.distributed_context.run_on_rank_zero((self.path / name).exists)

    def write_on_rank_zero(self, name: str, write: Callable[[Path], object]) -> None:
        """Call `write` with the path of `name`. The other ranks wait until it returns."""
        self.distributed_context.run_on_rank_zero(lambda: bool(write(self.path / name)))

    def load_or_compute_metrics(self, compute: Callable[[], Any]) -> Any:
        """Return `metrics.json`. If it is absent or damaged, all ranks call `compute` first."""
        metrics = self.distributed_context.run_on_rank_zero(self._read_metrics)
        if metrics is not None:
            log.info("This run has finished already.")
            return metrics
        metrics = compute()
        self.write_on_rank_zero("metrics.json", lambda path: write_json(path, metrics))
        return self.distributed_context.run_on_rank_zero(self._read_metrics)

    def _read_metrics(self) -> Any:
        path = self.path / "metrics.json"
        try:
            metrics = read_json(path)
            if metrics.keys() >= {"format_version", "methods", "labels"}:
                return metrics
        except FileNotFoundError:
            return None
        except ValueError, AttributeError:
            pass
        log.warning("%s is damaged, and is computed again.", path)
        return None

    @contextmanager
    def lock_file(self, name: str) -> Iterator[None]:
        """Wait until no other job holds the lock for `name`, and hold it for the block."""
        path = (self.path / name).with_suffix(".lock")
        with FileLock(path) if self.distributed_context.is_global_zero else nullcontext():
            yield


def _read_manifest(directory: Path) -> tuple[str, dict[str, Any]]:
    path = directory / _MANIFEST
    try:
        manifest = read_json(path)
        version, kind, config = (manifest[key] for key in ("format_version", "kind", "config"))
        config = dict(config)
    except ValueError, LookupError, TypeError:
        raise KnotError(f"{path} is damaged, so the run cannot resume; {_ADVICE}") from None
    check_format_version(version, RUN_FORMAT, directory)
    return kind, config


def _resolve_directory(context: RunContext, output_dir: str | None) -> Path:
    return context.working_directory / Path(output_dir or DEFAULT_PARENT_DIRECTORY).expanduser()


def _resolve_run_directory(
    context: RunContext, output_dir: str | None, name: str, identity: Mapping[str, Any]
) -> Path:
    path = _resolve_directory(context, output_dir)
    has_subdirectory = context.sweep_name or output_dir is None
    return path / f"{name}-{hash_values(identity)[:8]}" if has_subdirectory else path


def iter_resumable_configs(
    context: RunContext, output_dir: str | None, name: str, identities: Iterable[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Yield the stored config of each of `identities`, then those of the sweep's other jobs."""
    directories = [_resolve_run_directory(context, output_dir, name, each) for each in identities]
    if context.sweep_name and output_dir:
        directories += sorted(_resolve_directory(context, output_dir).glob("*/"))
    for directory in directories:
        with suppress(OSError, KnotError):  # `lock_run_directory` reports a damaged manifest.
            yield _read_manifest(directory)[1]


def read_run_config(context: RunContext, output_dir: str | None) -> dict[str, Any]:
    """Return the stored config of the run that has labels in `output_dir`, or {} if none is."""
    directory = _resolve_directory(context, output_dir)
    has_run = all((directory / name).exists() for name in (_MANIFEST, "labels.jsonl"))
    return _read_manifest(directory)[1] if has_run else {}


def _check_ownership(directory: Path, kind: str, identity: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse a directory that has the results of another config, and return its stored config."""
    results = [name for name in _RESULT_FILES if (directory / name).exists()]
    if not results:
        return {}
    if not (directory / _MANIFEST).exists():
        raise KnotError(f"{directory} already holds {results[0]}; {_ADVICE}")
    stored_kind, stored_config = _read_manifest(directory)
    if stored_kind != kind:
        raise KnotError(f"{directory} holds the results of `knot {stored_kind}`; {_ADVICE}")
    # `knot label` stores only some sections, and training in its directory adds the others.
    sections = [name for name in identity if name in stored_config]
    old, new = (
        flatten_mapping({name: config[name] for name in sections})
        for config in (stored_config, identity)
    )
    for key in old | new:
        if old.get(key) != new.get(key) and key in ("data.contents", "records"):
            raise KnotError(f"{directory} holds a run on different records; {_ADVICE}")
        if old.get(key) != new.get(key):
            raise KnotError(
                f"{directory} holds a run with a different config: {key} was {old.get(key)!r:.60} "
                f"and is now {new.get(key)!r:.60}; {_ADVICE}"
            )
    return stored_config


@contextmanager
def _acquire_directory(directory: Path, kind: str, identity: Mapping[str, Any]) -> Iterator[None]:
    _check_ownership(directory, kind, identity)
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".knot-lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise KnotError(f"another run is working in {directory}") from None
    try:
        remove_temporary_files(directory)
        remove_temporary_files(directory / "checkpoints")
        config = _check_ownership(directory, kind, identity) | dict(identity)
        manifest = {"format_version": RUN_FORMAT, "kind": kind, "config": config}
        write_json(directory / _MANIFEST, manifest)
        log.info("Output directory: %s", directory)
        yield
    finally:
        lock.release()


@contextmanager
def lock_run_directory(
    context: RunContext, output_dir: str | None, kind: str, name: str, identity: Mapping[str, Any]
) -> Iterator[RunDirectory]:
    """Lock the directory of a run for the duration of the block.

    Args:
        output_dir: the directory. If it is None, or in a sweep, the run gets the subdirectory
            `<name>-<fingerprint of identity>`.
        kind: the command that owns the directory.
        identity: everything that determines the results.
    """
    distributed_context, fingerprint = context.distributed_context, hash_values(identity)
    if len(set(distributed_context.gather(fingerprint))) > 1:
        raise KnotError("the processes of this job see different records, models or options")
    path = _resolve_run_directory(context, output_dir, name, identity)
    is_writer = distributed_context.is_global_zero
    with _acquire_directory(path, kind, identity) if is_writer else nullcontext():
        distributed_context.gather(None)  # No process starts in a directory that is refused.
        yield RunDirectory(path, distributed_context)
        distributed_context.gather(None)
