"""Run a command under Hydra: once, or once for each job of a sweep."""

import os
import sys
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from knot.cli.console import configure_logging, disable_loading_bars, run_reporting_errors
from knot.cli.job import Command, Job
from knot.cli.overrides import check_flags, check_secrets, explain_hydra_error, prepare_arguments
from knot.cli.processes import launch_distributed
from knot.cli.sweep import SweepCallback
from knot.errors import KnotError
from knot.hydra_config import register_defaults, resolve_config
from knot.runtime.run_directory import DEFAULT_PARENT_DIRECTORY
from knot.runtime.storage import get_package_directory


def _create_job(config: DictConfig, sweep_name: str | None) -> Job:
    values = resolve_config(config)
    if isinstance(prompt := values.get("teacher", {}).get("prompt"), str):
        values["teacher"]["prompt"] = prompt.replace("\\n", "\n")  # A shell line has no line break.
    values["cache_dir"] = str(Path(str(values["cache_dir"])).expanduser().absolute())
    heading = f"\n# {' '.join(HydraConfig.get().overrides.task)}\n\n" if sweep_name else ""
    return Job(config=values, sweep_name=sweep_name, heading=heading)


def _get_sweep_directory(output_dir: object) -> str:
    return str(Path(str(output_dir or DEFAULT_PARENT_DIRECTORY)).expanduser())


def run_hydra_command(command: str, arguments: Sequence[str], run_job: Command) -> int:
    """Return the exit status. In a sweep, a job that fails does not stop the others."""
    status = run_reporting_errors(lambda: check_secrets(arguments))
    if status := status or run_reporting_errors(lambda: check_flags(command, arguments)):
        return status
    statuses, sweeps = [0], SweepCallback.sweeps
    OmegaConf.register_new_resolver("sweep_directory", _get_sweep_directory, replace=True)

    # A launcher may pickle this function, and call it on another machine.
    @hydra.main(str(get_package_directory("conf")), register_defaults(command), version_base="1.3")
    def run_task(config: DictConfig) -> None:
        configure_logging()
        disable_loading_bars()

        def launch_job() -> Path | None:
            return launch_distributed(
                _create_job(config, sweeps[0].name if sweeps else None), run_job
            )

        with chdir(Path.cwd()):
            if sweeps:
                state = HydraConfig.get()
                sweeps[0].run_job(state.job.num, list(state.overrides.task), launch_job)
            else:
                statuses.append(run_reporting_errors(launch_job))

    def run_hydra() -> None:
        try:
            with SweepCallback.exit_stack:
                run_task()
        except HydraException as error:
            raise KnotError(explain_hydra_error(command, error)) from None

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of exiting.
    original_argv, sys.argv = sys.argv, ["knot", *prepare_arguments(command, arguments)]
    try:
        statuses.append(run_reporting_errors(run_hydra))
    finally:
        sys.argv = original_argv
        if sweeps:
            statuses.append(run_reporting_errors(sweeps.pop().report_results))
    return max(statuses)
