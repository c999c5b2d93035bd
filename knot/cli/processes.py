"""Start a job on the devices and nodes that `trainer.devices` and `trainer.num_nodes` name."""

import logging
import os
import signal
import sys
from dataclasses import replace
from functools import partial
from multiprocessing import active_children, get_context
from pathlib import Path
from threading import RLock
from typing import Any

from tqdm import tqdm
lazy from lightning import Fabric
lazy from lightning.fabric.plugins.environments.lightning import LightningEnvironment
lazy from lightning.fabric.strategies.ddp import DDPStrategy
lazy from torch.multiprocessing.spawn import ProcessException

from knot.cli.console import (
    configure_logging,
    disable_loading_bars,
    run_reporting_errors,
    suppress_library_warnings,
)
from knot.cli.job import Command, Job
from knot.config import TrainerConfig, validate_config
from knot.errors import KnotError, summarize_error
from knot.runtime.distributed import COLLECTIVE_TIMEOUT, get_distributed_context
from knot.runtime.progress import disable_progress_bars
lazy from knot.runtime.hub import resolve_device

# A spawned process logs a banner as it joins the group, before any function of Knot is called.
suppress_library_warnings()


def launch_distributed(job: Job, run_job: Command) -> Path | None:
    """Call `run_job`, which must be picklable, in each process, with its `distributed_context`."""
    options = validate_config(TrainerConfig, job.config["trainer"])
    if (options.devices, options.num_nodes) == (1, 1):
        if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise KnotError("set trainer.devices and trainer.num_nodes to what torchrun started")
        return run_job(job)
    # Devices are counted without the scheduler's environment, which may reject the allocation.
    fabric = _create_fabric(options, "popen", LightningEnvironment())
    process_count = fabric.strategy.num_processes * fabric.strategy.num_nodes
    if process_count == 1:
        fabric.accelerator.setup_device(fabric.strategy.parallel_devices[0])
        return run_job(job)
    inputs = (job.config.get("data", {}).get("path"), getattr(run_job, "keywords", {}).get("file"))
    if "-" in inputs:
        raise KnotError("several processes cannot share standard input; name a file")
    fabric = _create_fabric(options, "popen")
    if not fabric.strategy.cluster_environment.creates_processes_externally:
        return _spawn_processes(_create_fabric(options, "spawn"), job, run_job)
    return _join_scheduled_processes(fabric, process_count, job, run_job)


def _create_fabric(options: TrainerConfig, start_method: Any, environment: Any = None) -> Any:
    accelerator = resolve_device(options.accelerator).type
    try:
        return Fabric(
            accelerator=accelerator,
            devices=options.devices,
            num_nodes=options.num_nodes,
            strategy=DDPStrategy(start_method=start_method, timeout=COLLECTIVE_TIMEOUT),
            plugins=environment,
        )
    except Exception as error:
        raise KnotError(f"trainer: {summarize_error(error)}") from None


def _run_in_process_group(job: Job, run_job: Command) -> Path | None:
    distributed_context = get_distributed_context()
    if not distributed_context.is_global_zero:
        logging.getLogger("knot").setLevel(logging.ERROR)
        disable_progress_bars()
    directory = run_job(replace(job, distributed_context=distributed_context))
    return directory if distributed_context.is_global_zero else None


def _join_scheduled_processes(
    fabric: Any, process_count: int, job: Job, run_job: Command
) -> Path | None:
    try:
        fabric.launch()
    except (ValueError, RuntimeError) as error:
        raise KnotError(f"trainer: {summarize_error(error)}") from None
    if fabric.world_size != process_count:
        raise KnotError("start one task for each device, as with srun --ntasks-per-node=N")
    # The other processes must see this one exit, so a failure also ends a sweep.
    directories = []
    if status := run_reporting_errors(
        lambda: directories.append(_run_in_process_group(job, run_job))
    ):
        sys.exit(status)
    return directories[0] if directories else None


def _spawn_processes(fabric: Any, job: Job, run_job: Command) -> Path | None:
    """Unlike Lightning's default launcher, this does not run the command line again."""
    errors = get_context("spawn").SimpleQueue()
    existing_children = set(active_children())
    try:
        directory: Path | None = fabric.launch(partial(_run_spawned_process, job, run_job, errors))
    except KeyboardInterrupt:
        for process in set(active_children()) - existing_children:
            process.kill()  # This is safe, since every file is written atomically.
        raise
    except ProcessException as error:
        reason = errors.get() if not errors.empty() else None
        if reason is None and "Traceback" in str(error):
            raise
        raise KnotError(reason or f"{summarize_error(error)}; the same command continues") from None
    return directory


def _run_spawned_process(job: Job, run_job: Command, errors: Any, _: object) -> Path | None:
    # Torch sends SIGINT when the parent dies, and a background job would ignore it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tqdm.set_lock(RLock())  # The default is a semaphore, which a killed process would leak.
    configure_logging()
    disable_loading_bars()
    try:
        return _run_in_process_group(job, run_job)
    except (KnotError, OSError) as error:
        errors.put(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        os._exit(130)  # Torch would report success, and the parent would wait for a result.
