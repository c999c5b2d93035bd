"""Sweeps and `srun` on a real one-node Slurm cluster that the tests start, without accounting."""

import csv
import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])),
        reason="needs munge and Slurm",
    ),
]

KNOT = Path(sys.executable).with_name("knot")
LAUNCHER = ["-m", "hydra/launcher=submitit_slurm"]
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=1
NodeName=localhost CPUs=2
PartitionName=test Nodes=localhost Default=YES
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


@pytest.fixture(scope="module", autouse=True)
def _start_cluster():
    with ExitStack() as stack:
        # A socket's path must be short, so this is not under pytest's directory.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = {"controller_port": find_free_port(), "node_port": find_free_port()}
        config = SLURM_CONFIG.format(directory=directory, user=getpass.getuser(), **ports)
        (directory / "slurm.conf").write_text(config)
        # No cgroup is used, and unlike the version 2 plugin this one loads without systemd.
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (directory / "munge.key-file").write_bytes(os.urandom(64))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        patch.setenv("OMP_NUM_THREADS", "1")

        def start_daemon(*command):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)

        files = ("socket", "key-file", "pid-file", "seed-file")
        start_daemon("munged", "-F", "--force", *(f"--{f}={directory}/munge.{f}" for f in files))
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: "idle" in run_command("sinfo", "-h", "-o", "%T").stdout.split(), 40)
        yield
        run_command("scancel", "--partition=test")
        wait_until(lambda: not run_command("squeue", "-h").stdout, 40)


@pytest.fixture
def job_options(server, bridges):
    return [f"data.path={bridges(12)}", *server.options, "labels.entailment=null"]


def test_sweep_waits_for_last_job_after_cancelled_jobs(job_options):
    options = [*job_options, "model.epochs=1", "baselines=[]", "logger=none", "output_dir=s"]
    options += ["model.factors=2,3,4", "hydra.launcher.array_parallelism=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([KNOT, "train", *LAUNCHER, *options], **pipes) as process:
        array_id = wait_until(lambda: run_command("squeue", "-h", "-o", "%F").stdout.split())[0]
        wait_until(lambda: list(Path("s").glob(".sweep-*/*.json")))
        run_command("scancel", f"{array_id}_1", f"{array_id}_0")  # One is pending, one running.
        run_command("scancel", "--signal=KILL", f"{array_id}_0")
        out, err = process.communicate(timeout=400)
    assert process.returncode == 1 and "2 of 3 jobs failed" in err and "Traceback" not in err, err
    assert "job model.factors=2 failed: it was stopped" in err and f"{array_id}_0" in err
    assert "job model.factors=3 failed: it was stopped" in err and "The best job" in out
    [row] = csv.DictReader(next(Path("s").glob("sweep-*.csv")).read_text().splitlines())
    assert row["model.factors"] == "4"


def test_unknown_partition_prints_error_without_traceback(knot, job_options):
    err = knot("label", *LAUNCHER, "hydra.launcher.partition=absent", *job_options, status=1).err
    assert err.splitlines()[-1].startswith("knot: cannot submit the jobs") and "absent" in err


def test_srun_tasks_share_labeling_and_send_each_call_once(knot, job_options, server):
    knot("label", *job_options, "cache_dir=other", "output_dir=expected")
    call_count = len(server.bodies)
    options = [*job_options, "trainer.devices=2", "trainer.accelerator=cpu", "output_dir=out"]
    process = run_command("srun", "--ntasks-per-node=2", KNOT, "label", *options)
    assert process.returncode == 0, process.stderr
    assert Path("out/labels.jsonl").read_text() == Path("expected/labels.jsonl").read_text()
    assert len(server.bodies) == 2 * call_count
