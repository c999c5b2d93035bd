import json
from pathlib import Path

import numpy as np
import pytest

from pqeid.reproduce import dual, grouping_errors, pilot, recovery, scaling
from pqeid.reproduce.__main__ import main

QACC = Path(__file__).parents[3] / "shared/data/qacc/ConflictQA_Dataset-part.json"


def test_table_2_matches_within_monte_carlo_error():
    (report,) = recovery.compute_table2(trials=500)
    for name, (mae, standard_error, *rates) in report.rows.items():
        paper_mae, *paper_rates = recovery.PAPER_TABLE_2[name]
        assert mae == pytest.approx(paper_mae, abs=4 * standard_error)
        np.testing.assert_allclose(rates, paper_rates, atol=0.03)


def test_table_3_matches_its_printed_digits():
    (report,) = recovery.compute_table3()
    rounded = {name: tuple(round(x, 3) for x in row) for name, row in report.rows.items()}
    assert rounded == recovery.PAPER_TABLE_3


def test_table_4_merges_lose_interactions_and_splits_add_overlap_mass():
    error_report, audit_report = grouping_errors.compute_table4(trials=40)
    _, _, overlap, identifiable = error_report.rows["MERGE"]
    assert overlap == 0
    assert identifiable < 0.9
    for name in ("SPLIT", "ROOT"):
        _, _, overlap, identifiable = error_report.rows[name]
        assert overlap > 1
        assert identifiable == 1
    assert all(
        consistent_rate == 1 and true_rate < 0.9
        for consistent_rate, _, true_rate in audit_report.rows.values()
    )


def test_table_4_with_zero_error_rate_recovers_true_game():
    error_report, audit_report = grouping_errors.compute_table4(trials=2, error_rate=0)
    np.testing.assert_allclose(list(error_report.rows.values()), [[1, 0, 0, 1]] * 5, atol=1e-12)
    np.testing.assert_array_equal(list(audit_report.rows.values()), 1)


def test_table_5_dual_certificate_abstains_when_map_grouping_is_wrong():
    rows = dual.compute_table5(trials=200)[0].rows
    assert rows["Low/NEG"][2] > rows["Medium/NEG"][2] > rows["High/NEG"][2]
    map_coverage, map_accuracy, dual_coverage, _ = rows["High/NEG"]
    assert map_coverage > 0.8 > map_accuracy
    assert dual_coverage < 0.1


def test_table_9_signs_are_wrong_without_true_grouping():
    rows = dual.compute_table9(trials=20)[-1].rows
    assert rows["aligned_strong/included"] == [20, 0, 20, 0]
    assert rows["discordant/included"] == [0, 0, 0, 0]
    assert rows["discordant/excluded"] == [20, 20, 20, 20]


def test_table_10_matches_published_coalition_counts():
    (report,) = scaling.compute_table10(trials=1)
    for name, (exact, truncated, reduction, *_) in report.rows.items():
        assert (exact, truncated, round(reduction, 1)) == scaling.PAPER_TABLE_10[name][:3]


def test_table_6_returns_known_outcome_on_synthetic_questions(tmp_path):
    record = {
        "contexts": ["Voss did.", "By Voss.", "Her work.", "Reed did."],
        "sources": ["one.org", "two.org", "www.two.org", "three.org"],
        "firstAnswer": "Reed",
        "firstContext": "['D']",
        "secondAnswer": "Voss",
        "secondContext": "['A', 'B', 'C']",
        "thirdAnswer": float("nan"),
        "correctAnswer": "voss ",
    }
    path = tmp_path / "qacc.json"
    path.write_text(json.dumps([record] * 4 + [record | {"correctAnswer": "a note"}]))
    table, _, replication, _ = pilot.compute_table6(path, questions=4)
    assert "4 of 4 questions" in table.title
    assert all(accuracy == 1 and loss < np.log(2) for accuracy, loss, _ in table.rows.values())
    assert replication.rows["raw-context count"] == [1, 1, 0, 0]
    assert replication.rows["unique-root count"] == replication.rows["pqeid units"] == [1] * 4


@pytest.mark.skipif(not QACC.exists(), reason="the QACC file is absent")
def test_table_6_copies_change_passage_counts_but_not_unit_counts():
    rows = pilot.compute_table6(QACC)[2].rows
    assert rows["raw-context count"][0] > rows["raw-context count"][-1]
    assert len(set(rows["pqeid units"])) == 1


def test_command_prints_measured_and_published_figures(capsys):
    main(["table3"])
    assert "0.971 [0.971]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["table2", "--trials", "0"], "at least 1"), (["table6", "absent.json"], "absent.json")],
)
def test_command_reports_invalid_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
