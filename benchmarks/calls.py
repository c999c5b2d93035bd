"""Drop@3 against teacher calls, on HotpotQA questions with all their sentences as units.

Needs `pip install context-cite matplotlib`. DATA is the directory that the bundled estimator was
built from, so that its training questions are excluded.
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as tf
from bundled_estimator.corpus import Corpus

from knot import Knot, LocalTeacher
from knot.attribution.protocol import Attribution
from knot.cli.console import configure_logging, disable_loading_bars
from knot.evaluation.baselines import BM25Baseline, StringRule
from knot.evaluation.interventions import attribute_record, measure_effects
from knot.evaluation.references import BudgetedKnot, LeaveOneOut, SessionProvider
from knot.evaluation.views import build_mean_view
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.runtime.progress import iter_with_progress
from knot.runtime.storage import hash_values

CACHE = Path("~/.cache/knot").expanduser()
ABLATIONS = 64


class CausalAdapter:
    """Adapts a sequence-to-sequence model for context-cite, which expects a causal one."""

    def __init__(self, model):
        self.model, self.device = model, model.device

    def __call__(self, input_ids, attention_mask, labels):
        answer = labels[:, labels[0] != -100]
        logits = self.model(input_ids[:, : -answer.shape[1]], labels=answer).logits
        return argparse.Namespace(logits=torch.nn.functional.pad(logits, (0, 0, 0, 1)))


class ContextCiteAblations:
    """The package's ablations and scores, with its defaults and the teacher's prompt."""

    def __init__(self, teacher):
        with mock.patch("nltk.download"):  # For its sentence splitter, which is not used here.
            from context_cite import solver, utils
        self.teacher, self.solver, self.utils = teacher, solver.LassoRegression(), utils
        name = teacher.identity["model"]
        self.tokenizer = tf.AutoTokenizer.from_pretrained(name)
        self.seq2seq = tf.AutoConfig.from_pretrained(name).is_encoder_decoder
        auto = tf.AutoModelForSeq2SeqLM if self.seq2seq else tf.AutoModelForCausalLM
        model = auto.from_pretrained(name, dtype="float32")
        self.model = CausalAdapter(model) if self.seq2seq else model

    def load_ablations(self, record):
        def encode_prompt(mask):
            kept = [text for text, keep in zip(record.texts, mask, strict=True) if keep]
            prompt = self.teacher.prompt(record.question, kept)
            return self.tokenizer.encode(prompt, add_special_tokens=self.seq2seq)

        key = hash_values(self.teacher.describe(), record.question, record.texts, record.response)
        if not (path := CACHE / "context-cite" / f"{key}.npz").exists():
            answer = self.tokenizer.encode(record.response, add_special_tokens=self.seq2seq)
            arrays = self.utils.get_masks_and_logit_probs(
                self.model,
                self.tokenizer,
                ABLATIONS,
                len(record.texts),
                encode_prompt,
                answer,
                0.5,
                1,
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, *arrays)
        return np.load(path).values()


class ContextCite:
    """Fits the package's Lasso on the first `calls` ablations, each of which has its own seed."""

    def __init__(self, ablations, calls):
        self.ablations, self.calls = ablations, calls

    def attribute_records(self, records):
        for record in records:
            masks, logits = (array[: self.calls] for array in self.ablations.load_ablations(record))
            outputs = self.ablations.utils.aggregate_logit_probs(logits)
            scores = self.ablations.solver.fit(masks, outputs, logits.shape[1])[0]
            yield Attribution(scores, call_count=self.calls)


def select_questions(directory, split, count):
    """Return the shortest questions of 20 sentences or more, since cost grows with length."""
    records = [r for r in Corpus(directory, CACHE).load_benchmark("hotpotqa") if r.split == split]
    records = [record for record in records if len(record.texts) >= 20]
    return sorted(records, key=lambda record: len(record.context))[:count]


def plot_results(results, path, title):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    families = dict.fromkeys(name.split(", ")[0] for name in results[0])
    for panel, metric in zip(panels, ("drop@3", "suff@3"), strict=True):
        for family, marker in zip(families, "os^vDX*", strict=False):
            names = [name for name in results[0] if name.split(", ")[0] == family]
            calls, values = (
                np.array([[question[name][key] for name in names] for question in results])
                for key in ("calls", metric)
            )
            errors = values.std(0, ddof=1) / len(values) ** 0.5
            style = {"marker": marker, "capsize": 2, "elinewidth": 0.6, "label": family}
            panel.errorbar(calls.mean(0), values.mean(0), errors, **style)
        panel.set(xlabel="teacher calls per question", ylabel=metric.capitalize(), ylim=(0, 1))
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{title}; bars are standard errors", fontsize=10)
    figure.savefig(path, dpi=130)


def main():
    configure_logging()
    disable_loading_bars()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default="google/flan-t5-small")
    parser.add_argument("--model", help="by default the bundled estimator")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--split", default="test")
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()
    teacher, model = (
        LocalTeacher(options.teacher, cache=CACHE),
        Knot.load(options.model, cache=CACHE),
    )
    ablations, sessions = ContextCiteAblations(teacher), SessionProvider(teacher, AnswerMatcher())
    attributors = {
        "Knot": model,
        **{f"Knot, {n} calls": BudgetedKnot(sessions, model, n) for n in (4, 8, 16)},
        "LOO": LeaveOneOut(sessions),
        **{f"context-cite, {n} calls": ContextCite(ablations, n) for n in (8, 16, 32, ABLATIONS)},
        "String rule": StringRule(),
        "BM25": BM25Baseline(),
    }
    records, results = select_questions(options.data, options.split, options.questions), []
    for record in iter_with_progress("questions", records, len(records)):
        session = sessions.open_session(record)
        results.append(measure_effects(session, attribute_record(session.record, attributors), [3]))
    units = np.mean([len(record.texts) for record in records])
    title = f"{len(records)} HotpotQA questions of {units:.0f} sentences, {options.teacher}"
    print(f"{title}\n\n| method | calls | Drop@3 | Suff@3 |\n|---|---|---|---|")
    for name, row in build_mean_view(results)["methods"].items():
        print(f"| {name} | {row['calls']:.0f} | {row['drop@3']:.2f} | {row['suff@3']:.2f} |")
    if options.figure:
        plot_results(results, options.figure, title)


if __name__ == "__main__":
    main()
