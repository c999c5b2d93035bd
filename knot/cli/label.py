"""`knot label`."""

from pathlib import Path

from knot.cli.job import Job
from knot.config import TrainConfig, validate_config
from knot.labeling.run import label_records


def run_job(job: Job) -> None:
    config = validate_config(TrainConfig, job.config)
    path = label_records(config=config, context=job).path
    assert path is not None
    is_absolute = Path(config.output_dir or "").expanduser().is_absolute()
    job.print_result(path if is_absolute else path.relative_to(job.working_directory))
