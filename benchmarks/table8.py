"""Reproduce the PQ-EID paper's Table 8: two models' coalition games on QACC (5.6 and 6.6).

python benchmarks/table8.py ConflictQA_Dataset.json
"""

import argparse
import hashlib
import json
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import permutations
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from tqdm import tqdm

import pqeid
from knot import LocalTeacher
from pqeid.reproduce.pilot import ConflictQuestion, parse_conflict
from pqeid.reproduce.report import Report

Floats = NDArray[np.float64]

SEED, UNIT_COUNT, PERMUTATION_COUNT, RESAMPLE_COUNT = 20261012, 5, 3, 10_000
# The question comes first, so that all 70 prompts share it as a prefix.
PROMPT = (
    "Use the evidence to answer the question. Reply with the letter of the right option.\n\n"
    "Question: {question}\n\nEvidence:\n{context}"
)
CONTEXT = "{}\n\nOptions:\nA. {}\nB. {}"
ROWS = (
    "mean absolute order delta",
    "its 95% interval, from",
    "its 95% interval, to",
    "share with a sign change",
    "higher-order mass",
    "the same by domain alone",
    "share preferring the correct answer",
)
PAPER = {
    "SmolLM2-1.7B-Instruct": (0.1126, 0.0949, 0.1319, 13 / 60, 0.7733, 0.7290, 44 / 60),
    "Qwen2.5-0.5B-Instruct": (0.2632, 0.2190, 0.3098, 11 / 60, 0.7628, 0.7236, 43 / 60),
}


class Case(NamedTuple):
    """`answers` has the correct one first, and `domains` one entry for each unit."""

    question: str
    answers: list[str]
    units: list[str]
    domains: list[str | None]

    def list_orders(self) -> list[Sequence[int]]:
        """Return every coalition in the given order, then three other orders of all units."""
        coalitions = [
            [i for i in range(UNIT_COUNT) if mask >> i & 1] for mask in range(2**UNIT_COUNT)
        ]
        other_orders = list(permutations(range(UNIT_COUNT)))[1:]
        rng = random.Random(_compute_digest(SEED, self.question))
        return [*coalitions, *rng.sample(other_orders, PERMUTATION_COUNT)]

    def list_contexts(self) -> list[str]:
        """Return the evidence and options for each order, with the answers in both positions."""
        return [
            CONTEXT.format("\n".join(self.units[i] for i in order), *answers)
            for order in self.list_orders()
            for answers in (self.answers, self.answers[::-1])
        ]


def _compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _build_case(text: str, question: ConflictQuestion) -> Case | None:
    """Select each answer's first unit, then the first other units, in search-result order."""
    domains = [pqeid.registered_domain(passage.source) for passage in question.passages]
    claims = [tuple(i in indices for indices in question.support[:2]) for i in range(len(domains))]
    units = pqeid.group_by(zip(domains, claims, strict=True))
    units_by_answer = [
        [u for u in units if claims[u[0]] == side] for side in ((True, False), (False, True))
    ]
    if len(units) < UNIT_COUNT or not all(units_by_answer):
        return None
    selected_units = sorted(
        list(dict.fromkeys([units_by_answer[0][0], units_by_answer[1][0], *units]))[:UNIT_COUNT]
    )
    texts = [" ".join(question.passages[i].text for i in unit) for unit in selected_units]
    return Case(
        text, list(question.answers[:2]), texts, [domains[unit[0]] for unit in selected_units]
    )


def select_cases(qacc: Path, count: int) -> list[Case]:
    """Return a seeded sample of `count` eligible questions from the file `qacc`."""
    cases = []
    for number, row in enumerate(json.loads(qacc.read_bytes()), 1):
        try:
            if (question := parse_conflict(row)) and (
                case := _build_case(row["question"], question)
            ):
                cases.append(case)
        except LookupError, TypeError, ValueError:
            raise ValueError(f"{qacc}: row {number} is not a QACC record") from None
    if not 2 <= count <= len(cases):
        raise ValueError(f"--questions must be from 2 to {len(cases)}, got {count}")
    return [cases[i] for i in np.random.default_rng(SEED).permutation(len(cases))[:count]]


@lru_cache(maxsize=1)
def _load_teacher(model: str) -> LocalTeacher:
    return LocalTeacher(model, prompt=PROMPT, dtype="float32")


def measure_case(model: str, output_directory: Path, case: Case) -> dict[str, Any]:
    """Return the margins of `case.list_orders()` and their cost, cached in `output_directory`."""
    teacher, contexts = _load_teacher(model), case.list_contexts()
    messages = [PROMPT.format(question=case.question, context=context) for context in contexts]
    path = output_directory / f"{_compute_digest(teacher.identity, messages)}.json"
    if not path.exists():
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(_score_contexts(teacher, case.question, contexts)))
        temporary_path.replace(path)
    return json.loads(path.read_bytes())


def _score_contexts(teacher: LocalTeacher, question: str, contexts: list[str]) -> dict[str, Any]:
    if not teacher.calls:
        teacher.log_likelihood("?", [], [[]], ["A"])  # Loads the weights, which is not timed.
    usage_before, start = asdict(teacher.usage), time.process_time()
    # Each prompt keeps one context, so that a single batch shares the common prefixes.
    removed = ~np.eye(len(contexts), dtype=bool)
    letters = [teacher.add_leading_space(letter) for letter in "AB"]
    scores = teacher.log_likelihood(question, contexts, removed, letters)
    margins = scores.reshape(-1, 4) @ np.array([1, -1, -1, 1]) / 2
    usage = {key: count - usage_before[key] for key, count in asdict(teacher.usage).items()}
    return {"margins": margins.tolist(), "seconds": time.process_time() - start} | usage


def _compute_order_deltas(margins: Floats) -> Floats:
    """Return [cases]: the mean absolute change of the full coalition's margin when reordered."""
    games, reordered = np.split(margins, [2**UNIT_COUNT], 1)
    return np.abs(reordered - games[:, -1:]).mean(1)


def _compute_bootstrap_interval(values: Floats) -> tuple[float, float, float]:
    means = np.random.default_rng(SEED).choice(values, (RESAMPLE_COUNT, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(values.mean()), low, high


def summarize_margins(cases: Sequence[Case], margins: Floats) -> list[float]:
    """Return the figures of `ROWS`, from `margins` [cases, orders]."""
    games, reordered = np.split(margins, [2**UNIT_COUNT], 1)
    merged = [
        pqeid.quotient(g, pqeid.group_by(c.domains)) for g, c in zip(games, cases, strict=True)
    ]
    return [
        *_compute_bootstrap_interval(_compute_order_deltas(margins)),
        ((reordered > 0) != (games[:, -1:] > 0)).any(1).mean(),
        *(
            float(np.mean([pqeid.interaction_mass(pqeid.mobius(g)) for g in tables]))
            for tables in (games, merged)
        ),
        (games[:, -1] > 0).mean(),
    ]


def run_paired_test(first: Floats, second: Floats) -> list[float]:
    """Return the mean difference in order delta, its interval, and the sign-flip p-value."""
    differences = _compute_order_deltas(first) - _compute_order_deltas(second)
    test = stats.permutation_test(
        [differences],
        np.mean,
        permutation_type="samples",
        n_resamples=4 * RESAMPLE_COUNT,
        random_state=SEED,
    )
    return [*_compute_bootstrap_interval(differences), test.pvalue]


def build_reports(cases: Sequence[Case], runs: dict[str, list[dict[str, Any]]]) -> list[Report]:
    margins = {name: np.array([result["margins"] for result in run]) for name, run in runs.items()}
    figures = zip(*(summarize_margins(cases, values) for values in margins.values()), strict=True)
    paper = zip(*(PAPER.get(name, [None] * len(ROWS)) for name in runs), strict=True)
    merged_case_count = sum(len(pqeid.group_by(case.domains)) < UNIT_COUNT for case in cases)
    costs = {}
    for name, run in runs.items():
        seconds, tokens, reused = (
            sum(result[key] for result in run)
            for key in ("seconds", "prompt_tokens", "reused_tokens")
        )
        costs[name] = (seconds / 3600, tokens, tokens - reused)
    first, second = runs
    pair = f"{second} - {first}"
    return [
        Report(
            f"Table 8: {len(cases)} questions, {merged_case_count} with units of one domain",
            list(runs),
            dict(zip(ROWS, figures, strict=True)),
            dict(zip(ROWS, paper, strict=True)),
        ),
        Report(
            "Paired difference in order delta",
            ("mean", "2.5%", "97.5%", "p"),
            {pair: run_paired_test(margins[second], margins[first])},
            {pair: (0.1507, 0.1087, 0.1964, 0.00005)} if list(runs) == list(PAPER) else {},
            (".3f", ".3f", ".3f", ".5f"),
        ),
        Report(
            "Cost",
            ("CPU hours", "input tokens", "tokens computed"),
            costs,
            dict(zip(PAPER, [(8.20, 924_738, None), (5.16, 875_088, None)], strict=True)),
            (".2f", ",", ","),
        ),
    ]


def _run_experiment(options: argparse.Namespace) -> list[Report]:
    cases = select_cases(options.qacc, options.questions)
    names = [Path(_load_teacher(model).identity["model"]).name for model in options.models]
    if names[0] == names[1]:
        raise ValueError("--models takes two models with different names")
    options.output_dir.mkdir(parents=True, exist_ok=True)
    process_count = max(1, options.processes)
    thread_count = max(1, torch.get_num_threads() // process_count)
    runs = {}
    with ProcessPoolExecutor(
        process_count, get_context("spawn"), torch.set_num_threads, (thread_count,)
    ) as pool:
        map_cases = pool.map if process_count > 1 else map
        for name, model in zip(names, options.models, strict=True):
            results = map_cases(partial(measure_case, model, options.output_dir), cases)
            runs[name] = list(tqdm(results, name, len(cases), unit="question"))
    return build_reports(cases, runs)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("qacc", type=Path, help="QACC's ConflictQA_Dataset.json")
    parser.add_argument(
        "--models",
        nargs=2,
        default=["HuggingFaceTB/SmolLM2-1.7B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"],
    )
    parser.add_argument("--questions", type=int, default=60)
    parser.add_argument("--processes", type=int, default=1, help="each loads a copy of the model")
    parser.add_argument(
        "--output-dir", type=Path, default=Path("runs/table8"), help="a rerun resumes from it"
    )
    try:
        print(*_run_experiment(parser.parse_args(arguments)), sep="\n\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
