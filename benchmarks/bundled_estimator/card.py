"""The bundled estimator's model card, with every figure measured as it is written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from bundled_estimator.corpus import PARTS, SEED, Corpus
from bundled_estimator.facts import TOPICS, generate_fact_record
from bundled_estimator.labeling import LikelihoodPart
from knot import Knot, Record, TrainingResult
from knot.attribution.support_predictor import SUPPORT_ENTAILMENT_MODEL
from knot.records import build_removal_mask
from knot.runtime.storage import create_rng

_CASES = {5: 56, 280: 14}
_METHODS = ("Knot", "Knot, no response", "Lex-HGB", "All-HGB", "String rule")
_FORMS = {
    "short": "",
    "long": ", answered in sentences",
    "choice": ", made multiple-choice",
    "crowded": ", among look-alikes",
    "polar": ", asked as yes or no",
    "unanswerable": ", left out so that the teacher refuses",
    "known": ", known to the teacher and in no unit",
    "chain": ", in two hops",
    "paragraphs": ", whole paragraphs",
}
_AUTHORS = {
    "quotesum": "people",
    "mtrag": "GPT-4o, Llama-3.1-405B and people",
    "mtrag_un": "the set's references",
    "expertqa": "GPT-4",
    "gensearch": "search engines",
    "facts": "templates, or the teacher",
}
_CARD = """\
# The bundled Knot estimator

Predicts how a QA model's answer changes, and how much log-probability each part of it loses, when
passages are removed. `Knot.load()` and `knot score` use it. It has {weights:,} weights. Its
answer-change head reads the frozen `{encoder}`, and its
token head reads only the text. `python benchmarks/build_bundled_estimator.py DATA --install`
rebuilds it and writes this card. The labels of those two heads are model-labelled.

## What the token head learnt from

The log-probability of each token of {response_count:,} responses, under 8 removals each, from
SmolLM2 in float32. A response has 3 to 7 units of up to 60 words, and is cut after about 60 words.
"Facts" are invented for the purpose, with copies, paraphrases, distractors and two hops.

{likelihoods}

It never saw `llmx`, `salad`, or any label from SmolLM2-135M. `docs/results.md` has its quality
on those.

## What the answer-change head learnt from

Whether the teacher's answer changed. The figures are squared errors on all test rows, from one
seed. The baselines learnt from the same labels. Lex-HGB is gradient boosting on word overlap with
the question, and All-HGB the same on all features of this head. The string rule predicts a change
once all units with the response are gone.

{errors}

Over all test rows the calibration error is {ece:.3f}. Its extractive reader learnt from the
reference answers of other SQuAD and HotpotQA questions.

## A fact among distractors

Mean predicted sensitivity on new invented cases, whose sentence patterns are those of training. The
last column is the share of cases in which the two copies rank first and second.

{facts}

## Limits

- The teachers are small. A large model knows more without passages and reads paraphrases better, so
  its answers should change less often than predicted.
- The token head matches words and their stems. It underrates a unit that says the same in other
  words, and the first of two hops. Units can replace each other in its game, but never help only
  together. A budget of calls corrects all three.
- The sensitivity of a response of several statements follows from the token head's drops. It was
  not calibrated on paragraph answers.
- It learnt from English. In other languages, the scores of a whole response come from the n-gram
  fallback of `docs/languages.md`.
- Where a teacher guesses at multiple choice, there is little to predict.
- Its training units were at most a paragraph long. With no response, it ranks a decisive unit of
  2,000 words first but underrates its loss, at about 0.4.
- A score says what an answer depends on, not whether it is true.

## Licences

| source | credit | licence |
|---|---|---|
| SQuAD 1.1 | Rajpurkar et al. 2016 | CC BY-SA 4.0 |
| HotpotQA | Yang et al. 2018 | CC BY-SA 4.0 |
| QACC | Liu et al. 2025 | CC BY-SA 3.0 |
| Wikipedia passages | Wikipedia contributors | CC BY-SA 4.0 |
| QuoteSum | Schuster et al. 2024 | CC BY-SA 4.0 |
| MTRAG | IBM | Apache-2.0 |
| ExpertQA | Malaviya et al. 2024 | MIT |
| answers of generative search engines | Liu et al. 2023, Slobodkin et al. 2024 | Apache-2.0 |
| flan-t5, SmolLM2, the cross-encoder | Google, Hugging Face, Sentence Transformers | Apache-2.0 |
| the entailment model | Laurer et al. 2023 | MIT |

The directory holds weights and hashes of the training questions, and no text of these sources.
"""
_SUPPORT_HEADING = "## What the support head learnt from"
_SUPPORT_SECTION = """\
{heading}

It reads token coverage, lexical features and the frozen
`{model}`. `--support` refits only this head.
Of the labels below, those of `expertqa`, `gensearch`, `quotesum` and `mtrag` are by each set's
annotators, and those of `mtrag` are for whole responses. The paraphrases and their changed versions
are model-written. The other rows are generated by rules from these sets, and from the short answers
of SQuAD, HotpotQA and QACC. It never saw `salad`. `docs/support.md` has its quality.

{labels}

"""


def add_support_section(card: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `card` with a new section on the support head, which was fitted on `rows`."""
    counts = Counter(
        (row["dataset"], label["supported"])
        for row in rows
        for label in row["statements"]
        if row["split"] == "train"
    )
    table = [[name, counts[name, True], counts[name, False]] for name in dict(list(counts))]
    labels = tabulate(table, ["source", "supported", "unsupported"], "github")
    section = _SUPPORT_SECTION.format(
        heading=_SUPPORT_HEADING, model=SUPPORT_ENTAILMENT_MODEL, labels=labels
    )
    before, next_heading, after = card.partition("## A fact among distractors")
    return before.partition(_SUPPORT_HEADING)[0] + section + next_heading + after


def _format_error_table(metrics: Mapping[str, Any], labels: Sequence[Record]) -> str:
    trained = Counter(record.dataset for record in labels if record.split == "train")
    rows = []
    for name in dict.fromkeys(str(record.dataset) for record in labels):
        view, part = metrics["benchmarks"].get(name), PARTS.get(name)
        errors = [f"{view['methods'][m]['mse']:.3f}" if view else "" for m in _METHODS]
        about = f"{part.benchmark}{_FORMS[part.form]}, up to {part.units} units" if part else name
        teacher = part.teacher.split("/")[1] if part else "flan-t5-small"
        rows.append([about, teacher, trained[name], view["questions"] if view else 0, *errors])
    headings = ["questions", "teacher", "train", "test", *_METHODS]
    return tabulate(rows, headings, tablefmt="github", disable_numparse=True)


def measure_fact_cases(model: Knot, cases: Sequence[Record]) -> list[float]:
    """Return the means for cases that state their fact twice.

    They are of removing the only copy, one of two and both, and of both copies ranking on top.
    """
    figures = []
    for twice in cases:
        units = twice.passages
        a, b = (i for i, unit in enumerate(units) if unit.origin == "fact")
        once = twice.replace(units=units[:b] + units[b + 1 :])
        masks = [
            build_removal_mask([[a]], len(units) - 1),
            build_removal_mask([[a], [b], [a, b]], len(units)),
        ]
        single, double = model.attribute_records([once, twice])
        [only_copy], two_copies = (
            single.predict_sensitivity(masks[0]),
            double.predict_sensitivity(masks[1]),
        )
        on_top = set(np.argsort(-double.scores)[:2]) == {a, b}
        figures.append([only_copy, two_copies[:2].mean(), two_copies[2], on_top])
    return list(np.mean(figures, 0))


def _format_fact_table(model: Knot, corpus: Corpus) -> str:
    rows, fillers = [], corpus.get_fillers("test")
    for distractors, count in _CASES.items():
        rng = create_rng(SEED, "card", distractors)
        topics = rng.sample(TOPICS * 2, count)
        cases = [generate_fact_record(topic, 2, distractors, fillers, rng) for topic in topics]
        for has_response in (True, False):
            views = [case.replace(response=case.answer if has_response else None) for case in cases]
            rows.append(
                [
                    distractors,
                    count,
                    "given" if has_response else "none",
                    *measure_fact_cases(model, views),
                ]
            )
    headings = ["distractors", "cases", "response", "only copy", "one of two", "both", "on top"]
    return tabulate(rows, headings, tablefmt="github", floatfmt=".2f")


def _format_likelihood_table(labels: Mapping[LikelihoodPart, Sequence[Record]]) -> str:
    rows = []
    for part, records in labels.items():
        counts = Counter(record.split for record in records if record.likelihoods)
        author = _AUTHORS.get(part.source, f"the teacher, {part.style}")
        rows.append(
            [part.source, author, f"SmolLM2-{part.teacher}", counts["train"], counts["dev"]]
        )
    return tabulate(rows, ["questions", "responses by", "teacher", "train", "dev"], "github")


def format_model_card(
    result: TrainingResult,
    likelihood_labels: Mapping[LikelihoodPart, Sequence[Record]],
    change_labels: Sequence[Record],
    corpus: Corpus,
) -> str:
    model, metrics = result.model, result.metrics
    return _CARD.format(
        weights=sum(weight.numel() for weight in model.network.parameters()),
        encoder=model.metadata.encoder.model,
        response_count=sum(bool(r.likelihoods) for rs in likelihood_labels.values() for r in rs),
        likelihoods=_format_likelihood_table(likelihood_labels),
        errors=_format_error_table(metrics, change_labels),
        ece=metrics["methods"]["Knot"]["ece"],
        facts=_format_fact_table(model, corpus),
    )
