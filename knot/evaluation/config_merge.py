"""An evaluation's config: the defaults, then the checkpoint's config, then the overrides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from knot.config import TEACHER_CONFIGS, EvaluateConfig, merge_configs, validate_config
from knot.errors import KnotError
from knot.teachers import prompts
from knot.teachers.server.address import check_url, is_loopback

INHERITED_SECTIONS = ("seed", "data", "candidates", "teacher", "judge", "labels")
# A checkpoint may come from anyone, so it never chooses code to run, a key or a file to send.
_NEVER_INHERITED = ("function", "log_likelihood_function", "api_key_env", "prompt_file")
_DATA_SOURCES = ("name", "benchmarks", "path", "loader")


@dataclass(frozen=True)
class MergedConfig:
    """The config of an evaluation, and how it differs from that of the training run.

    Attributes:
        has_new_data: `config.data` names test data other than the run's own labels.
        test_size: the size of a sample of the run's own test split, if one is requested.
        has_teacher_overrides: `config.teacher` is not only the run's own.
        teacher_problem: why `config.teacher` cannot be called, if it cannot.
    """

    config: EvaluateConfig
    has_new_data: bool
    test_size: int | None
    has_teacher_overrides: bool
    teacher_problem: str | None


def _get_stored_teacher(training: Mapping[str, Any]) -> dict[str, Any]:
    """Return the teacher that the labels describe, with the run's other options for it."""
    configured = {"kind": "local"} | training["config"]["teacher"]
    described = {"kind": "local"} | (training["teacher"] or configured)
    if described["kind"] != configured["kind"]:
        configured = {}
    teacher: dict[str, Any] = configured | described
    if teacher["kind"] == "function":  # The labels' revision includes a hash of the source files.
        teacher["revision"] = configured.get("revision")
    return teacher


def _is_loopback_url(url: object) -> bool:
    try:
        return is_loopback(check_url(str(url)))
    except KnotError:
        return False


def _inherit_teacher(stored: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the stored options that are unsafe, or that were derived for another model or style."""
    kind = stored["kind"]
    if kind not in TEACHER_CONFIGS or overrides.get("kind", kind) != kind:
        return {}
    dropped = set(_NEVER_INHERITED)
    if not _is_loopback_url(stored.get("base_url")):
        dropped.add("base_url")
    if is_new_model := overrides.get("model", stored.get("model")) != stored.get("model"):
        dropped |= {"revision", "window", "dtype"}
    if "prompt_file" in overrides:
        dropped.add("prompt")
    if is_new_model or "style" in overrides:
        if stored.get("prompt") in prompts.DEFAULTS:
            dropped.add("prompt")
        if stored.get("max_new_tokens") == prompts.NEW_TOKENS.get(stored.get("style", "")):
            dropped.add("max_new_tokens")
    options = TEACHER_CONFIGS[kind].model_fields.keys() - dropped
    return {name: value for name, value in stored.items() if name in options}


def _find_teacher_problem(
    training: Mapping[str, Any], overrides: Mapping[str, Any], config: EvaluateConfig
) -> str | None:
    if not (training["teacher"] or overrides.keys() & {"kind", "model"}):
        return "the run's labels name no single teacher; name one with teacher.model="
    stored_url = _get_stored_teacher(training).get("base_url")
    if config.teacher.kind == "server" and stored_url and not config.teacher.base_url:
        return (
            f"the checkpoint's teacher is at {stored_url!s:.200}, and records are not sent to a "
            "URL from a file; name the server with teacher.base_url="
        )
    return None


def merge_evaluation_config(
    training: Mapping[str, Any], overrides: Mapping[str, Any], *, has_records: bool = False
) -> MergedConfig:
    """Merge the three layers of an evaluation's config.

    Args:
        training: the `training` entry of the model's metadata.
        overrides: nested options, as the user gave them.
        has_records: the caller supplies the test records itself.
    """
    data, teacher = overrides.get("data", {}), overrides.get("teacher", {})
    stored = {name: training["config"][name] for name in INHERITED_SECTIONS}
    stored = merge_configs(stored, {"labels": {"relabel": False}, "data": {"loader": None}})
    stored["teacher"] = _inherit_teacher(_get_stored_teacher(training), teacher)
    has_new_data = has_records or any(data.get(name) for name in _DATA_SOURCES)
    if has_new_data:
        if bool(data.get("benchmarks")) != bool(stored["data"]["benchmarks"]):
            del stored["candidates"]  # Benchmarks and users' files have different defaults.
        stored["data"] = {"name": "file", "seed": stored["data"]["seed"]}
    config = validate_config(EvaluateConfig, merge_configs(stored, overrides))
    return MergedConfig(
        config,
        has_new_data=has_new_data,
        test_size=None if has_new_data else data.get("size", {}).get("test"),
        has_teacher_overrides=bool(teacher),
        teacher_problem=_find_teacher_problem(training, teacher, config),
    )
