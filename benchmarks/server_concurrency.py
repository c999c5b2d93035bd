"""Measure how full `knot score --calls` and `knot review` keep a mock server of fixed latency.

python benchmarks/server_concurrency.py [--records 192] [--latency 1] [--concurrency 8]
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

from knot.cli import main as run_knot

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from fake_server import FakeServer, create_completion, find_builder


def write_records(path, record_count):
    with path.open("w") as file:
        for number in range(record_count):
            units = [f"Fog hid town {number} for {days} days." for days in range(7)]
            units.insert(number % 8, f"Voss{number} built it.")
            row = {"question": f"Who built bridge {number}?", "units": units}
            print(json.dumps(row | {"response": f"Voss{number}"}), file=file)


def measure_command(command, options):
    """Print the mean number of requests in flight, from the first request to the last reply."""
    intervals = []

    def create_reply(message, _):
        start = time.perf_counter()
        time.sleep(options.latency)
        intervals.append((start, time.perf_counter()))
        token = {"token": find_builder(message), "logprob": -0.1}
        return create_completion(token["token"], logprobs={"content": [token]})

    with FakeServer() as server, redirect_stdout(StringIO()):
        server.reply = create_reply
        overrides = [*server.options, f"teacher.concurrency={options.concurrency}"]
        if run_knot([*command.split(), "records.jsonl", *overrides, "entailment=null"]):
            sys.exit(1)
    seconds = max(end for _, end in intervals) - min(start for start, _ in intervals)
    in_flight = sum(end - start for start, end in intervals) / seconds
    print(f"| `knot {command}` | {len(intervals):,} | {seconds:.0f} s | {in_flight:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=192)
    parser.add_argument("--latency", type=float, default=1, help="seconds for each request")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--commands", nargs="+", default=["score --calls 8", "review"])
    options = parser.parse_args()
    print("| command | requests | time | mean requests in flight |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_records(Path("records.jsonl"), options.records)
        for command in options.commands:
            measure_command(command, options)


if __name__ == "__main__":
    main()
