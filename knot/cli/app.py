"""The `knot` command."""

import argparse
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from knot.cli.console import configure_logging, print_error, run_reporting_errors
from knot.cli.garbage_collection import reduce_collection_frequency
from knot.cli.page_path import check_page_path
from knot.errors import KnotError, format_suggestion
lazy from knot.cli.hydra_app import run_hydra_command
lazy from knot.cli.scoring_session import Task
lazy from knot.datasets.columns import FIELDS

# Commands that take only Hydra overrides, and their summaries.
_HYDRA_COMMANDS = {
    "train": "label questions, train an estimator and compare it with baselines",
    "label": "only label questions",
    "evaluate": "evaluate a trained estimator: checkpoint=PATH",
}
_TEACHER_EXAMPLE = "teacher.model=NAME, or teacher=server teacher.base_url=URL"
# Commands that take a file: their summaries, and what their overrides are for.
_FILE_COMMANDS = {
    "score": (
        "rank each record's units by dependency, and cite them for each sentence",
        f"To check the scores against your QA model, name it: {_TEACHER_EXAMPLE}.",
    ),
    "review": (
        "order answered questions for review, the riskiest first",
        f"For a better order at four calls a record, name your QA model: {_TEACHER_EXAMPLE}.",
    ),
    "audit": (
        "exact interactions between a record's passages, with certified signs",
        f"Options include audit.questions=, audit.max_calls=, output_dir= and {_TEACHER_EXAMPLE}.",
    ),
}
_TASK_FLAGS = ("explain", "support", "top", "head")
_COLUMN_PREFIX = "data.columns."


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more; got {text!r}")
    return int(text)


_COUNT: dict[str, Any] = {"type": _parse_count, "metavar": "N"}
_OUTPUT_FLAGS: dict[str, dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "one line a record"}
}
_ESTIMATOR_FLAGS = _OUTPUT_FLAGS | {
    "--html": {
        "metavar": "PATH",
        "help": "also write a page that shows each sentence's passages, quotes and support",
    },
    "--model": {
        "metavar": "PATH",
        "help": "run directory, model directory or .ckpt; by default the bundled estimator",
    },
    "--head": {"metavar": "MODULE.CLASS", "help": "the class of the model's custom head"},
    "--device": {"default": "auto", "help": "auto, cpu or cuda"},
}
_FLAGS = {
    "score": _ESTIMATOR_FLAGS
    | {
        "--explain": {"action": "store_true", "help": "add backups and a sufficient set"},
        "--support": {"action": "store_true", "help": "add whether each sentence is supported"},
        "--calls": _COUNT | {"help": "teacher calls a record; 16"},
    },
    "review": _ESTIMATOR_FLAGS | {"--top": _COUNT | {"help": "only the N riskiest"}},
    "audit": _OUTPUT_FLAGS,
}


def _create_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    parser = ArgumentParser(
        prog="knot",
        description="Find out which passages a QA model's answer depended on.",
        epilog="`knot COMMAND --help` lists a command's options.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {name: subparsers.add_parser(name, help=s) for name, s in _HYDRA_COMMANDS.items()}
    for name, (summary, overrides_help) in _FILE_COMMANDS.items():
        parsers[name] = subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"knot {name} FILE [flags] [OPTION=VALUE ...]",
            epilog=f"{overrides_help} If the file has other field names, map them, as in "
            f"{_COLUMN_PREFIX}question=prompt. `knot {name} FILE --cfg job` lists the rest.",
        )
        formats = "JSON Lines, JSON, CSV, Parquet or .xlsx, also as .gz; - is standard input"
        subparser.add_argument("file", metavar="FILE", help=formats)
        for flag, options in _FLAGS[name].items():
            subparser.add_argument(flag, **options)
    return parser, parsers


def _run_job(command: str, job: object, **options: Any) -> Any:
    # The command is imported inside the job, so that Hydra's help and errors appear at once.
    return import_module(f"knot.cli.{command}").run_job(job, **options)


def _run_with_hydra(command: str, overrides: Sequence[str], **options: Any) -> int:
    return run_hydra_command(command, overrides, partial(_run_job, command, **options))


def _check_overrides(parser: ArgumentParser, command: str, overrides: Sequence[str]) -> None:
    hydra_arguments = ["--cfg", "job", "--resolve"]
    if command == "audit":
        hydra_arguments += ["-m", "--multirun"]
    for item in overrides:
        option = item.partition("=")[0]
        if item not in hydra_arguments and (item.startswith("-") or "=" not in item):
            suggestion = format_suggestion(option, ["--help", *_FLAGS[command]])
            suggestion = suggestion or format_suggestion(option, ["teacher.model="])
            parser.error(f"unrecognized arguments: {item}{suggestion}")
        if option == "model" and "--model" in _FLAGS[command]:
            parser.error("name the estimator with --model PATH")


def _split_columns(
    parser: ArgumentParser, overrides: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the column mapping, which needs no Hydra, and the other overrides."""
    columns, others = {}, []
    for item in overrides:
        option, _, value = item.lstrip("+").partition("=")
        if not option.startswith(_COLUMN_PREFIX):
            others.append(item)
        elif (field := option.removeprefix(_COLUMN_PREFIX)) in FIELDS:
            columns[field] = value.strip("'\"")
        else:
            suggestion = format_suggestion(field, FIELDS) or f"; the fields are {', '.join(FIELDS)}"
            parser.error(f"{option} is not an option{suggestion}")
    return columns, others


def _run_scoring(options: argparse.Namespace, columns: dict[str, str], overrides: list[str]) -> int:
    flags = {name: value for name, value in vars(options).items() if name in _TASK_FLAGS}
    if options.html is not None:
        try:
            flags["html"] = check_page_path(options.html, options.file)
        except (KnotError, OSError) as error:
            print_error(error)
            return 1
    task = Task(options.file, columns, options.model, options.json, **flags)
    calls = getattr(options, "calls", None)
    if not (overrides or calls):
        run = import_module(f"knot.cli.{options.command}").run_without_teacher
        return run_reporting_errors(lambda: run(task, options.device))
    flag_overrides = [f"trainer.accelerator='{options.device}'"]
    if calls is not None:
        flag_overrides.append(f"calls={calls}")
    return _run_with_hydra(options.command, flag_overrides + overrides, task=task)


def _dispatch_command(arguments: Sequence[str]) -> int:
    command = arguments[0] if arguments else "-"
    if command in _HYDRA_COMMANDS:
        return _run_with_hydra(command, arguments[1:])
    parser, parsers = _create_parsers()
    if command not in parsers and (suggestion := format_suggestion(command, parsers)):
        parser.error(f"{command} is not a command{suggestion}")
    options, overrides = parser.parse_known_args(arguments)
    parser = parsers[command := options.command]
    if "=" in options.file and overrides and "=" not in overrides[-1]:
        parser.error(f"FILE comes before the overrides: knot {command} FILE OPTION=VALUE")
    _check_overrides(parser, command, overrides)
    columns, overrides = _split_columns(parser, overrides)
    if command == "audit":
        audit_options = {"file": options.file, "columns": columns, "as_json": options.json}
        return _run_with_hydra(command, overrides, **audit_options)
    return _run_scoring(options, columns, overrides)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    reduce_collection_frequency()
    configure_logging()
    try:
        return _dispatch_command(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        print("knot: interrupted; the same command continues from here", file=sys.stderr)
        return 130
