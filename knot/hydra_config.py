"""Give Hydra the defaults of the config classes, beneath the groups in `conf/`."""

from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from knot.config import (
    BENCHMARK_DEFAULTS,
    TEACHER_CONFIGS,
    AuditConfig,
    CommandConfig,
    EvaluateConfig,
    ReviewConfig,
    ScoreConfig,
    TrainConfig,
    validate_config,
)
from knot.datasets.columns import FIELDS
from knot.errors import KnotError, summarize_error
from knot.evaluation.config_merge import INHERITED_SECTIONS
from knot.runtime.storage import get_package_directory

# Each command's primary config in `conf/`, and its config class.
_COMMANDS: dict[str, tuple[str, type[CommandConfig]]] = {
    "train": ("train", TrainConfig),
    "label": ("train", TrainConfig),
    "evaluate": ("evaluate", EvaluateConfig),
    "score": ("teacher_only", ScoreConfig),
    "review": ("teacher_only", ReviewConfig),
    "audit": ("teacher_only", AuditConfig),
}


def _dump_fields(config: BaseModel) -> dict[str, Any]:
    """Unlike `model_dump`, include the fields that are never stored."""
    return {name: _dump_fields(v) if isinstance(v, BaseModel) else v for name, v in config}


def _mark_missing(value: Any) -> Any:
    return {k: _mark_missing(v) for k, v in value.items()} if isinstance(value, dict) else MISSING


def _remove_missing(values: dict[str, Any]) -> dict[str, Any]:
    sections = {k: _remove_missing(v) if isinstance(v, dict) else v for k, v in values.items()}
    return {name: value for name, value in sections.items() if value not in (MISSING, {})}


def register_defaults(command: str) -> str:
    """Store the `*_defaults` configs that `conf/` refers to, and return the primary config's name.

    For `evaluate` the inherited sections have keys but no values, so Hydra's result holds only the
    overrides, which are merged after the checkpoint's config.
    """
    config_name, config_class = _COMMANDS[command]
    defaults = _dump_fields(config_class())
    if "data" in defaults:
        defaults["data"]["columns"] = dict.fromkeys(FIELDS)
    teachers = {kind: _dump_fields(each()) for kind, each in TEACHER_CONFIGS.items()}
    teachers["local"] = defaults.pop("teacher")
    nodes = {f"{kind}_teacher": values for kind, values in teachers.items()}
    nodes["benchmark"] = BENCHMARK_DEFAULTS
    if command == "evaluate":
        defaults["teacher"] = {**values for values in teachers.values()}
        defaults |= {name: _mark_missing(defaults[name]) for name in INHERITED_SECTIONS}
        nodes = {name: {} for name in nodes}
    for name, node in (nodes | {"command": defaults}).items():
        ConfigStore.instance().store(f"{name}_defaults", node)
    return config_name


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return a composed config as plain data, without the options that have no value."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise KnotError(f"{error.full_key}: {summarize_error(error)}") from None
    return _remove_missing(values)


def compose_command(command: str, overrides: list[str], *, with_hydra: bool = False) -> DictConfig:
    config_name = register_defaults(command)
    with initialize_config_dir(str(get_package_directory("conf")), version_base="1.3"):
        return compose(config_name, overrides, return_hydra_config=with_hydra)


def compose_config(*overrides: str) -> TrainConfig:
    """Return the config that `knot train` would use.

    Args:
        overrides: Hydra overrides, such as `"model=paper"` and `"model.lr=1e-3"`.
    """
    try:
        config = compose_command("train", list(overrides))
    except HydraException as error:
        raise KnotError(summarize_error(error)) from None
    return validate_config(TrainConfig, resolve_config(config))
