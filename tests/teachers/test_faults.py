"""Real processes that are killed, run out of disk, or share a job or a cache."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from fake_server import create_error

pytestmark = pytest.mark.slow

# A background job ignores SIGINT, so the default handler is restored.
MAIN = """
import signal, sys, knot.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(knot.cli.main())
"""
KNOT = [sys.executable, "-c", MAIN]


def start_knot(*arguments, env=None, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*KNOT, *arguments], env=environment, **pipes, **options)


def wait_for_exit(process, status=0):
    out, err = process.communicate(timeout=150)
    assert process.returncode == status and "Traceback" not in err, err
    return out, err


def read_labels(directory):
    return Path(directory, "labels.jsonl").read_text()


@pytest.fixture
def job(knot, server, bridges):
    """The options of a labeling run of 11 * 15 calls, whose labels are in `expected`."""
    options = [f"data.path={bridges(11)}", *server.options, "teacher.concurrency=4"]
    options.append("labels.entailment=null")  # Every process would load the model.
    knot("label", *options, "cache_dir=other", "output_dir=expected")
    server.calls = len(server.bodies)
    server.bodies.clear()
    return options


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_interrupted_run_repeats_only_calls_in_flight(
    signal_number, status, devices, job, knot, server
):
    stalled, released = threading.Event(), threading.Event()

    def hold_after_60_calls(*_):
        if len(server.bodies) > 60:
            stalled.set()
            released.wait(400)

    server.reply = hold_after_60_calls
    process = start_knot(
        "label", *job, "output_dir=out", f"trainer.devices={devices}", "trainer.accelerator=cpu"
    )
    assert stalled.wait(200)
    process.send_signal(signal_number)
    wait_for_exit(process, status)  # While its requests still hang.
    released.set()
    knot("label", *job, "output_dir=out")
    assert read_labels("out") == read_labels("expected")
    assert not list(Path("out").glob("*.draft"))
    assert server.calls <= len(server.bodies) <= server.calls + 4


def test_full_disk_prints_one_line_and_repeats_no_call(job, knot, server):
    def limit_file_size(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    command = ["train", *job, "model.epochs=2", "output_dir=out"]
    for size, file in ((8_000, "labels.jsonl"), (100_000, "best.ckpt")):
        _, err = wait_for_exit(start_knot(*command, preexec_fn=limit_file_size(size)), 1)
        assert file in err.splitlines()[-1]
    knot(*command)
    assert read_labels("out") == read_labels("expected") and len(server.bodies) == server.calls
    assert not list(Path("out").rglob("*.draft"))


def test_concurrent_runs_share_cache(job, knot, server):
    for process in [start_knot("label", *job, f"output_dir={name}") for name in "ab"]:
        wait_for_exit(process)
    assert read_labels("a") == read_labels("b") == read_labels("expected")
    assert "Teacher: 0 calls" in knot("label", *job, "output_dir=c").err


def test_two_processes_match_single_process_results(knot, tiny, bridges):
    options = [f"data.path={bridges(23)}", f"teacher.model={tiny('qwen2')}", "model=no_rank"]
    options += ["teacher.max_new_tokens=2", "model.epochs=2", "model.width=16"]
    options.append("labels.entailment=null")
    single_process = knot("train", *options, "cache_dir=c1", "output_dir=one")
    two = ["trainer.devices=2", "trainer.accelerator=cpu", "cache_dir=c2"]
    out, err = wait_for_exit(start_knot("train", *options, *two, "output_dir=two"))
    assert read_labels("two") == read_labels("one") and out.count(
        "Lex-HGB"
    ) == single_process.out.count("Lex-HGB")
    [usage_line] = [line for line in err.splitlines() if line.startswith("Teacher:")]
    assert usage_line in single_process.err

    def read_metrics(directory):
        return json.loads(Path(directory, "metrics.json").read_text())

    knot("evaluate", "checkpoint=two", "oracle.units=3", "cache_dir=c1", "output_dir=e1")
    wait_for_exit(start_knot("evaluate", "checkpoint=two", "oracle.units=3", *two, "output_dir=e2"))
    assert read_metrics("one")["labels"] == read_metrics("two")["labels"]
    for name in ("Knot", "Lex-HGB"):
        trained, again, shared = (
            read_metrics(f)["methods"][name]["mse"] for f in ("two", "e1", "e2")
        )
        assert trained == pytest.approx(again, abs=1e-4) and shared == pytest.approx(
            again, abs=1e-4
        )
    assert Path("e1/oracle.jsonl").read_text() == Path("e2/oracle.jsonl").read_text()


@pytest.mark.parametrize("scheduled", [False, True])
def test_two_nodes_send_each_call_once(scheduled, job, server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    rendezvous |= {"LOCAL_RANK": "0"} if scheduled else {}
    command = ["label", *job, "trainer.num_nodes=2", "trainer.accelerator=cpu", "output_dir=out"]
    nodes = [start_knot(*command, env=rendezvous | {"NODE_RANK": rank}) for rank in "01"]
    assert [wait_for_exit(node)[0].strip() for node in nodes] == [
        "out/labels.jsonl",
        "",
    ]
    assert read_labels("out") == read_labels("expected") and len(server.bodies) == server.calls


def test_failure_on_one_rank_stops_all_ranks_with_its_message(job, server):
    server.reply = lambda message, _: (
        create_error(400, "not this") if "bridge 3" in message else None
    )
    _, err = wait_for_exit(
        start_knot("label", *job, "trainer.devices=2", "trainer.accelerator=cpu"), 1
    )
    assert "not this" in err.splitlines()[-1] and err.count("knot:") == 1
    assert "Initializing" not in err


def test_torchrun_with_mismatched_devices_is_rejected(knot, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "set trainer.devices" in knot("label", status=1).err
