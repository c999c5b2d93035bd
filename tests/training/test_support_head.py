"""Training and evaluating the support head."""

import json
from pathlib import Path

import lightning
import numpy as np
import pytest
from pytest import approx

from knot import Knot, KnotDataModule, KnotError, KnotModule, Record, evaluate_estimator
from knot.evaluation.support import RecordRisks, build_support_views, compute_overlap_risks
from knot.labeling.answer_matching.entailment import EntailmentModel
from knot.labeling.support_labels import get_support_labels
from knot.models.support_fitting import SupportExample, fit_support_head
from knot.models.support_head import FEATURE_NAMES, stack_features

UNITS = ["The northern ferry leaves the old harbor daily at noon from pier 4.", "Fog is common."]
COPY = UNITS[0]
CHANGED = COPY.replace("4", "9")


@pytest.fixture(autouse=True)
def neutral_entailment(monkeypatch):
    """Only the lexical features separate the labels, and no entailment model runs."""
    monkeypatch.setattr(
        EntailmentModel, "predict_batch", lambda _, __, pairs: [(0.5, 0.5)] * len(pairs)
    )


def create_row(number, *, is_change_supported):
    labels = [
        {"start": 0, "end": len(COPY), "supported": True},
        {
            "start": len(COPY) + 1,
            "end": len(COPY) + 1 + len(CHANGED),
            "supported": is_change_supported,
        },
    ]
    row = {"question": f"When does ferry {number} leave?", "units": UNITS}
    return row | {"response": f"{COPY} {CHANGED}", "statements": labels, "support_weight": 5}


def predict_changed_support(model):
    return model.attribute_response("When does it leave?", UNITS, CHANGED).statements[0].support


def test_train_command_fits_only_support_head_without_teacher(knot, write):
    rows = [create_row(n, is_change_supported=True) for n in range(10)]
    output = knot(
        "train", f"data.path={write('labels.jsonl', rows)}", "output_dir=run", "logger=none"
    )
    model, bundled = Knot.load("run"), Knot.load()
    assert model.trained_heads == {"support"} and "Labelling" not in output.err
    assert predict_changed_support(bundled) < 0.5 < predict_changed_support(model)
    query = "When?", UNITS, COPY
    assert model.rank(*query) == bundled.rank(*query)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert list(metrics["support"]["statements"]["methods"]) == ["Knot", "Word overlap"]
    assert "Unsupported statements (2 questions, 4 statements)" in output.out


def test_module_stores_support_head_in_checkpoint():
    data = KnotDataModule([create_row(n, is_change_supported=True) for n in range(10)])
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, module = lightning.Trainer(max_epochs=5, accelerator="cpu", **options), KnotModule()
    trainer.fit(module, data)
    trainer.save_checkpoint("mine.ckpt")
    assert trainer.current_epoch == 1
    assert trainer.test(module, data, verbose=False)[0]["test/support"] < 2
    restored = KnotModule.load_from_checkpoint("mine.ckpt").to_estimator()
    assert (
        predict_changed_support(Knot.load("mine.ckpt")) == predict_changed_support(restored) > 0.5
    )


def test_evaluation_uses_bundled_head_for_version_1_model():
    path = Path(__file__).resolve().parents[1] / "stored" / "v1" / "two-sided"
    rows = [create_row(n, is_change_supported=False) for n in range(3)]
    methods = evaluate_estimator(path, rows, output_dir="out").metrics["support"]["statements"][
        "methods"
    ]
    assert methods["Knot (bundled)"]["auroc"] == methods["Word overlap"]["auroc"] == 1
    assert "Unsupported statements" in Path("out/report.html").read_text()


def test_fit_recovers_rate_of_each_cause_from_labels_of_whole_responses():
    plain = dict.fromkeys(FEATURE_NAMES[1:], 0.0)
    features = stack_features([plain, plain | {"novel_value": 1}])
    examples = [SupportExample([features[:1]], [True], 1000)]
    examples += [
        SupportExample([features], [label], weight) for label, weight in ((True, 300), (False, 700))
    ]
    assert fit_support_head(examples, None).predict_claims(features) == approx([1, 0.3], abs=0.03)


def test_fit_with_few_labels_stays_near_prior():
    prior = Knot.load().network.support
    features = stack_features([dict.fromkeys(FEATURE_NAMES[1:], 0.0)])
    head = fit_support_head([SupportExample([features], [False])], prior)
    assert np.abs((head.claim_weights - prior.claim_weights).numpy()).max() < 0.25


def test_support_views_have_known_auroc_and_calibration_error():
    records = [Record(**create_row(n, is_change_supported=bool(n))) for n in range(2)]
    risks = {"method": [RecordRisks([0.0, 0.5], 0.5), RecordRisks([0.0, 0.9], 0.9)]}
    views = build_support_views(records, risks, with_intervals=False)
    assert views["statements"]["methods"]["method"] == approx(
        {"auroc": 2 / 3, "auprc": 0.5, "ece": 0.35}
    )
    assert views["responses"]["methods"]["method"]["auroc"] == 0
    assert compute_overlap_risks(records[0]) == ([0, approx(1 / 12)], approx(1 / 13))


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({"start": 0, "end": 99, "supported": True}, r"statements\.0 needs integers"),
        ({"start": 0, "end": 4, "supported": "yes"}, "must be true, false or null"),
    ],
)
def test_invalid_support_label_names_its_record(label, message):
    with pytest.raises(KnotError, match=f"record 7: .*{message}"):
        get_support_labels(Record(id=7, question="Who?", response="Voss", statements=[label]))
