"""Resume a run in its stored dtype, although `dtype=auto` depends on the CPU."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from knot.runtime.run_directory import RunContext, iter_resumable_configs
from knot.runtime.storage import flatten_mapping
from knot.teachers.base import Teacher

log = logging.getLogger(__name__)

type Identity = dict[str, Any]


def _find_stored_dtype(identities: Mapping[str, Identity], configs: Iterable[Identity]) -> str:
    """Return the dtype that the first matching config has, or else the first of `identities`."""
    flat = {dtype: flatten_mapping(identity) for dtype, identity in identities.items()}
    first, second = flat.values()
    sections = [key.removesuffix("dtype") for key in first if first[key] != second[key]]
    for config in map(flatten_mapping, configs):
        # `knot label` stores only some of the sections.
        keys = [s + name for s in sections if s + "dtype" in config for name in ("model", "dtype")]
        for dtype, identity in flat.items():
            if keys and all(config.get(key) == identity.get(key) for key in keys):
                return dtype
    return next(iter(identities))


def restore_stored_dtype(
    teachers: Iterable[Teacher | None],
    get_identity: Callable[[], Identity],
    context: RunContext,
    output_dir: str | None,
    name: str,
) -> Identity:
    """Give the `teachers` that have an automatic dtype that of the stored run, or of rank 0.

    Args:
        teachers: the models that the run calls.
        get_identity: returns the run's identity, with the teachers' current dtypes.
        context: as in `lock_run_directory`, like `output_dir` and `name`.

    Returns:
        The identity of the run.
    """
    adjustable = [teacher for teacher in teachers if teacher and teacher.has_auto_dtype]
    if not adjustable:
        return get_identity()

    def apply_dtype(dtype: str) -> Identity:
        for teacher in adjustable:
            teacher.set_auto_dtype(dtype)
        return get_identity()

    default = adjustable[0].identity["dtype"]
    identities = {d: apply_dtype(d) for d in dict.fromkeys([default, "float32", "bfloat16"])}
    configs = iter_resumable_configs(context, output_dir, name, identities.values())
    distributed_context = context.distributed_context
    dtype = distributed_context.run_on_rank_zero(lambda: _find_stored_dtype(identities, configs))
    if dtype != default:
        log.info("The run keeps the dtype that it was started with, %s.", dtype)
    return apply_dtype(dtype)
