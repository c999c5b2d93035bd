"""Create the teacher that a config describes, and log its usage."""

import logging
from dataclasses import astuple
from pathlib import Path
from typing import Any

from knot.config import (
    CommandConfig,
    FunctionTeacherConfig,
    HubModelConfig,
    LocalTeacherConfig,
    PromptOptions,
    RuntimeConfig,
)
from knot.errors import KnotError
from knot.runtime.distributed import DistributedContext
from knot.teachers.base import Teacher
from knot.teachers.function import FunctionTeacher
from knot.teachers.importing import load_function
from knot.teachers.server.address import read_api_key
lazy from knot.teachers.local import LocalTeacher
lazy from knot.teachers.server.teacher import ServerTeacher

log = logging.getLogger(__name__)


def create_local_teacher(config: RuntimeConfig, model: HubModelConfig, **options: Any) -> Teacher:
    """Return a `LocalTeacher` for `model`, on the device and with the cache of `config`."""
    source = model.model_dump(include={"model", "revision", "dtype"})
    return LocalTeacher(**source, **options, device=config.device, cache=config.cache)


def _read_prompt(options: PromptOptions) -> str | None:
    if not options.prompt_file:
        return options.prompt
    if options.prompt:
        raise KnotError("give teacher.prompt or teacher.prompt_file, not both")
    try:
        return Path(options.prompt_file).expanduser().read_text("utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError:
        raise KnotError(f"{options.prompt_file}: not UTF-8; save the file as UTF-8") from None


def create_teacher(config: CommandConfig, process_count: int = 1) -> Teacher:
    """Return the teacher of `config`. The job's processes share `teacher.concurrency`."""
    teacher = config.teacher
    options = teacher.model_dump(include={"style", "max_new_tokens", "window"})
    if isinstance(teacher, LocalTeacherConfig):
        if not teacher.model:
            raise KnotError(
                "calls go to the model that gave the answers; name it with teacher.model=..., "
                "teacher=server or teacher=function"
            )
        options |= {"prompt": _read_prompt(teacher), "attention": teacher.attention}
        return create_local_teacher(config, teacher, **options)
    call_options: dict[str, Any] = {
        "concurrency": max(1, teacher.concurrency // process_count),
        "on_failure": teacher.on_failure,
        "cache": config.cache,
    }
    if isinstance(teacher, FunctionTeacherConfig):
        if not teacher.function:
            raise KnotError("teacher=function needs teacher.function=...")
        function, source_hash = load_function(teacher.function)
        scoring_hash = None
        if spec := teacher.log_likelihood_function:
            option = "teacher.log_likelihood_function"
            call_options["log_likelihood_function"], scoring_hash = load_function(spec, option)
        revision = " ".join(filter(None, [source_hash, scoring_hash, teacher.revision]))
        return FunctionTeacher(function, name=teacher.function, revision=revision, **call_options)
    if not teacher.base_url:
        raise KnotError("teacher=server needs teacher.base_url=...")
    options |= teacher.model_dump(include={"base_url", "revision", "timeout", "retries", "options"})
    options |= {"api_key": read_api_key(teacher.api_key_env), "prompt": _read_prompt(teacher)}
    return ServerTeacher(teacher.model, **options, **call_options)


def log_teacher_usage(teacher: Teacher, distributed_context: DistributedContext) -> None:
    """Log the calls and tokens of all processes together."""
    counts = distributed_context.gather((teacher.calls, teacher.cached, *astuple(teacher.usage)))
    calls, cached, prompt, reused, answer = map(sum, zip(*counts, strict=True))
    log.info("Teacher: %d calls, %d cached.", calls, cached)
    if prompt:
        log.info(
            "Tokens: %d in prompts, %d of them reused, and %d in answers.", prompt, reused, answer
        )
