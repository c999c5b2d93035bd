"""Print one of the paper's tables, with the measured and the published figures."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

from pqeid.reproduce.dual import compute_table5, compute_table9
from pqeid.reproduce.grouping_errors import compute_table4
from pqeid.reproduce.pilot import compute_table6
from pqeid.reproduce.recovery import compute_table2, compute_table3
from pqeid.reproduce.report import Report
from pqeid.reproduce.scaling import compute_table10

TABLES: list[Callable[..., list[Report]]] = [
    compute_table2,
    compute_table3,
    compute_table4,
    compute_table5,
    compute_table6,
    compute_table9,
    compute_table10,
]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the experiment named on the command line; its keyword arguments are the options."""
    parser = argparse.ArgumentParser(prog="python -m pqeid.reproduce", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for table in TABLES:
        command_name = table.__name__.removeprefix("compute_")
        command = commands.add_parser(command_name, help=table.__doc__, description=table.__doc__)
        command.set_defaults(table=table)
        for name, parameter in inspect.signature(table).parameters.items():
            if name == "qacc":
                command.add_argument(name, type=Path, help="QACC's ConflictQA_Dataset.json")
            else:
                command.add_argument(
                    f"--{name.replace('_', '-')}",
                    type=parameter.annotation,
                    default=parameter.default,
                    help="default: %(default)s",
                )
    options = vars(parser.parse_args(arguments))
    if options.get("trials", 1) < 1:
        parser.error(f"--trials must be at least 1, got {options['trials']}")
    try:
        reports = options.pop("table")(**options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(*reports, sep="\n\n")


if __name__ == "__main__":
    main()
