"""Time each command and public function, on a small input and a large one.

python benchmarks/interfaces.py LABELS [--stream COUNT | --statements]

LABELS is a labels file of a thousand questions or so. The teacher answers at once, but for the
audit's, so the times are Knot's own. --stream only scores COUNT short records, and
--statements only paragraph answers.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from knot.datasets.files import read_records, write_records

INSTANT = [
    "teacher=function",
    f"teacher.function={Path(__file__).with_name('memory.py').resolve()}:first_words",
    "teacher.style=short",
]


def measure_seconds(work, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return f"{(time.perf_counter() - start) / repeats:.2f} s"


def print_row(job, sizes, create_job, repeats=1):
    times = [measure_seconds(create_job(size), repeats) for size in sizes]
    print(f"| {job} | {'; '.join(f'{s:,}' for s in sizes)} | {'; '.join(times)} |", flush=True)


def create_command(*arguments):
    return partial(subprocess.run, list(map(str, arguments)), check=True, capture_output=True)


def measure_commands(records):
    def write_input(count, labelled=False):
        path = Path(f"{count}-{labelled}.jsonl")
        selected = records[:: len(records) // count][:count]
        write_records(path, (r if labelled else r.replace(subsets=None) for r in selected))
        return path

    def create_file_command(name, *options):
        return lambda n: create_command("knot", name, write_input(n), *options)

    def create_hydra_command(name, *options, labelled=True):
        def create_job(n):
            overrides = [option.format(n=n) for option in options]
            return create_command("knot", name, f"data.path={write_input(n, labelled)}", *overrides)

        return create_job

    print_row("`knot --help`", [1], lambda _: create_command("knot", "--help"), 5)
    print_row(
        "`import pqeid`", [1], lambda _: create_command(sys.executable, "-c", "import pqeid"), 5
    )
    print_row("`knot score`, questions", [1, 500], create_file_command("score"))
    print_row("`knot score --calls 16`", [1, 50], create_file_command("score", *INSTANT))
    print_row("`knot review`", [1, 500], create_file_command("review"))
    print_row("`knot label`", [1, 50], create_hydra_command("label", *INSTANT, labelled=False))
    sizes = [50, len(records)]
    print_row("`knot train`, on labels", sizes, create_hydra_command("train", "output_dir=run{n}"))
    print_row("`knot evaluate`", sizes, create_hydra_command("evaluate", "checkpoint=run{n}"))
    for count in (3, 8):
        write_records(Path(f"audit{count}"), [create_record(records, count)])
    print_row(
        "`knot audit`, flan-t5-small, units",
        [3, 8],
        lambda n: create_command("knot", "audit", f"audit{n}"),
    )


def create_record(records, count):
    texts = list(dict.fromkeys(text for record in records for text in record.texts))
    return type(records[0])(question=records[0].question, units=texts[:count])


def measure_functions(records):
    from knot import FunctionTeacher, Knot

    model, question, response = Knot.load(), records[0].question, records[0].response
    texts = create_record(records, 300).texts
    teacher = FunctionTeacher(lambda _, units: str(texts[3] in units))
    model.review(question, texts[:1], response)  # Warm-up.

    def create_call(method, **options):
        return lambda n: partial(method, question, texts[:n], response=response, **options)

    print_row(
        "`Knot.load` and a first `rank`", [1], lambda _: lambda: Knot.load().rank("Who?", ["I."])
    )
    print_row("`rank`, units", [11, 300], create_call(model.rank), 3)
    print_row("`rank` with 16 calls", [11, 300], create_call(model.rank, teacher=teacher), 3)
    print_row("`explain`", [11, 300], create_call(model.explain), 3)
    print_row("`review`", [11, 300], create_call(model.review), 3)
    every = [[i for i in range(11) if bits >> i & 1] for bits in range(2**11)]
    print_row(
        "`sensitivity` of 2,048 removals",
        [11, 300],
        create_call(model.sensitivity, removed=every),
        3,
    )


def measure_statements(records):
    """A response repeats 20 words of every sixth unit, each of about 100 words."""
    from knot import FunctionTeacher, Knot

    texts = list(dict.fromkeys(text for record in records for text in record.texts))
    passages = [" ".join(texts[i : i + 4]) for i in range(0, 1200, 4)]
    offsets = itertools.count()

    def create_query(unit_count):
        """Each query has new sentences, so that no entailment prediction comes from a cache."""
        units, offset = passages[:unit_count], next(offsets)
        sentences = [" ".join(u.split()[offset:][:20]).rstrip(".") + "." for u in units[::6]]
        return {"question": records[0].question, "units": units, "response": " ".join(sentences)}

    def score_file(record_count):
        Path("paragraphs.jsonl").write_text(f"{json.dumps(create_query(10))}\n" * record_count)
        return create_command("knot", "score", "paragraphs.jsonl", "--json")

    def compute_log_likelihood(question, units, response):
        return -10.0 * len(set(passages[::6]).difference(units))

    model = Knot.load()
    teacher = FunctionTeacher(lambda *_: "", log_likelihood_function=compute_log_likelihood)
    jobs = {
        "`rank`": model.rank,
        "`attribute_response`": model.attribute_response,
        "`attribute_response` with 16 calls": partial(model.attribute_response, teacher=teacher),
        "`explain`": model.explain,
        "`review`": model.review,
    }
    for name, method in jobs.items():
        method(**create_query(3))  # Warm-up.
        print_row(f"{name}, units", [10, 300], lambda n, f=method: partial(f, **create_query(n)))
    print_row("`knot score`, records of 10 units", [1, 500], score_file)


def measure_streaming(count):
    with Path("long.jsonl").open("w") as write_input:
        for n in range(count):
            record = {"question": f"Who built {n}?", "units": [f"Voss built {n}.", "Fog."]}
            print(json.dumps(record), file=write_input)
    start = time.perf_counter()
    process = subprocess.Popen(["knot", "score", "long.jsonl"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{count:,}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss // 1024} MiB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("labels")
    parser.add_argument("--stream", type=int)
    parser.add_argument("--statements", action="store_true")
    options = parser.parse_args()
    records = [record for _, record in read_records(options.labels)]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["KNOT_CACHE_DIR"] = directory
        if options.stream:
            measure_streaming(options.stream)
        elif options.statements:
            measure_statements(records)
        else:
            print("| job | sizes | times |\n|---|---|---|")
            measure_commands(records)
            measure_functions(records)


if __name__ == "__main__":
    main()
