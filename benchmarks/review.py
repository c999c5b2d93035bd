"""How well `knot review` finds wrong answers, beside the teacher's own confidence.

python benchmarks/review.py LABELS...

Each labels file names its teacher. Questions with options are left out, since small teachers answer
those by chance, and so are any that the bundled estimator was trained on. Metrics are on the test
split.
"""

import argparse

from knot import Knot, LocalTeacher
from knot.attribution.review import measure_assessment
from knot.datasets.files import read_records
from knot.datasets.splits import hash_overlap_keys
from knot.evaluation.screening import build_screening_view
from knot.labeling.answer_matching.matcher import AnswerMatcher
from knot.labeling.session import AblationSession
from knot.reporting.tables import build_view_table


def iter_assessments(model, path):
    """Yield each record, its assessments without and with calls, and the answer probability."""
    training_keys = set(model.metadata.training["seen"])
    records = [
        record
        for _, record in read_records(path)
        if record.split == "test"
        and record.correct is not None
        and not record.choices
        and training_keys.isdisjoint(hash_overlap_keys(record))
    ]
    identity = records[0].teacher
    teacher = LocalTeacher(identity["model"], dtype=identity["dtype"], cache="~/.cache/knot")
    for record, predicted in zip(records, model.assess_records(records), strict=True):
        session = AblationSession(record, teacher, AnswerMatcher())
        yield (
            record,
            predicted,
            measure_assessment(predicted, record, session),
            session.compute_confidence(),
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("labels", nargs="+")
    options, model = parser.parse_args(), Knot.load(cache="~/.cache/knot")
    files = {path: list(iter_assessments(model, path)) for path in options.labels}
    for path, rows in files.items():
        records, predictions, measured, probabilities = zip(*rows, strict=True)
        risks = {
            "knot review": [each.risk for each in measured],
            "knot review, no calls": [each.risk for each in predictions],
            "Risk@2 alone": [each.risk_at_k for each in measured],
            "Teacher's confidence": [-each for each in probabilities],
        }
        print(build_view_table(path, build_screening_view(records, risks)), end="\n\n")


if __name__ == "__main__":
    main()
