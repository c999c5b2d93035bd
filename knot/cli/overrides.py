"""Check and quote a command line for Hydra, and explain Hydra's errors."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from knot.config import format_teacher_requirement
from knot.errors import KnotError, format_suggestion, summarize_error
from knot.hydra_config import compose_command
from knot.runtime.storage import flatten_mapping, get_package_directory
from knot.teachers.server.address import KEY_ADVICE, check_url_has_no_secret, read_api_key

_SWEEP_FLAGS = ("-m", "--multirun")
# The long flags in Hydra's documentation.
_HYDRA_FLAGS = (
    *("--help", "--hydra-help", "--version", "--cfg", "--resolve", "--package", "--run"),
    *("--multirun", "--shell-completion", "--config-path", "--config-name", "--config-dir"),
    *("--experimental-rerun", "--info"),
)
# Options whose value is a path, a name or a prompt, and never Hydra's grammar.
_TEXT_OPTION = re.compile(
    r"\+*(output_dir|cache_dir|checkpoint|data\.columns\.\w+|[\w.]+\.(path|model|corpus|index|init"
    r"|reader|function|prompt|prompt_file|revision|base_url|project|entity|group))"
)


def check_secrets(arguments: Sequence[str]) -> None:
    """Refuse a key on the command line, which Hydra prints in errors and saves for a sweep."""
    for option, _, value in (argument.partition("=") for argument in arguments):
        if option.lower().endswith(("api_key", "apikey", ".key", "authorization")):
            raise KnotError(f"no option takes a key; {KEY_ADVICE}")
        if option.endswith("api_key_env"):
            for name in set(value.strip("'\"").split(",")) - {"null"}:
                read_api_key(name)
        if option.endswith("base_url"):
            check_url_has_no_secret(value)


def _quote_value(text: str) -> str:
    if text == "null" or re.fullmatch(r"""(['"]).*\1""", text, re.DOTALL):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def _quote_argument(argument: str, is_sweep: bool) -> str:
    """Quote a text value, so that `=`, brackets, accents and leading zeros are preserved."""
    option, _, value = argument.partition("=")
    if not (_TEXT_OPTION.fullmatch(option) and value) or re.match(r"""\[?['"]|choice\(""", value):
        return argument
    is_path = len(value) < 255 and Path(value).expanduser().exists()
    is_list = option == "checkpoint" and value.startswith("[") and value.endswith("]")
    if is_path or option.endswith("prompt") or not (is_list or (is_sweep and "${" not in value)):
        return f"{option}={_quote_value(value)}"
    items = (value[1:-1] if is_list else value).split(",")
    quoted = ",".join(_quote_value(item.strip()) for item in items)
    return f"{option}=[{quoted}]" if is_list else f"{option}={quoted}"


def prepare_arguments(command: str, arguments: Sequence[str]) -> list[str]:
    """Return `arguments` as Hydra needs them: `-m` first, and text values quoted."""
    flags = ["-m"] if any(argument in _SWEEP_FLAGS for argument in arguments) else []
    is_sweep = bool(flags) or any(a.startswith(("sweep=", "hydra.mode=MULTI")) for a in arguments)
    overrides = [_quote_argument(a, is_sweep) for a in arguments if a not in _SWEEP_FLAGS]
    if command in ("train", "label") and any(re.match(r"seed=.*[,(]", a) for a in overrides):
        # A sweep over seeds varies only the training. A later `data.seed=` takes precedence.
        overrides.insert(0, "data.seed=0")
    return flags + overrides


def _list_options(command: str) -> tuple[list[str], dict[str, list[str]]]:
    """Return a command's options, and the choices of each of its groups."""
    directory = get_package_directory("conf")
    values: Any = OmegaConf.to_container(compose_command(command, [], with_hydra=True))
    groups = {
        name: sorted(path.stem for path in (directory / name).glob("*.yaml"))
        for name in values.pop("hydra")["runtime"]["choices"]
        if (directory / name).is_dir()
    }
    return list(dict.fromkeys([*flatten_mapping(values), *groups])), groups


def check_flags(command: str, arguments: Sequence[str]) -> None:
    """Refuse an option that is typed as a flag, for which Hydra would only print its usage."""
    for flag in (argument.partition("=")[0] for argument in arguments):
        if flag.startswith("--") and flag not in _HYDRA_FLAGS:
            options = [f"{option}=" for option in _list_options(command)[0]]
            suggestion = format_suggestion(f"{flag[2:].replace('-', '_')}=", options)
            raise KnotError(f"options are written OPTION=VALUE, and not {flag}{suggestion}")


def _explain_missing_choice(
    path: str, options: Sequence[str], groups: dict[str, list[str]]
) -> str | None:
    group, _, choice = path.partition("/")
    if group not in groups:
        return None
    message = f"{group} is one of {', '.join(groups[group])}"
    option = "data.path" if group == "data" else f"{group}.model"
    if "/" in choice:  # A path or a Hub id.
        return (
            f"{message}; did you mean {'teacher.model' if group == 'model' else option}={choice}?"
        )
    alternative = f"; for your own, use {option}={choice}" if option in options else ""
    return message + (format_suggestion(choice, groups[group]) or alternative)


def explain_hydra_error(command: str, error: HydraException) -> str:
    """Return one line that says what is wrong with the command line, and the probable fix."""
    options, groups = _list_options(command)
    message = summarize_error(error)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _explain_missing_choice(error.missing_cfg_file, options, groups) or message
    if match := re.match(r"Could not override '([^']+)'", message):
        section, _, name = (option := match[1]).partition(".")
        if section == "teacher" and (requirement := format_teacher_requirement(name)):
            return f"teacher.{requirement}"
        if option.endswith("._target_"):
            return f"write +{option}=..., with a plus sign"
        suggestion = format_suggestion(option, options) or "; --help lists them"
        return f"{option} is not an option of this command{suggestion}"
    if message.startswith("Ambiguous value"):
        return f"{message}; add -m to sweep over several values, or put a list in [brackets]"
    if isinstance(error, OverrideParseException):
        if "=" not in error.override:
            example = "checkpoint" if command == "evaluate" else "data.path"
            return f"{error.override!r} is not OPTION=VALUE, such as {example}={error.override}"
        return (
            f"cannot read {error.override!r}; put a value with special characters in inner quotes"
        )
    return message
