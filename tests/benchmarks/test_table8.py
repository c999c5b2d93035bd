import json
from pathlib import Path

import numpy as np
import pytest
import table8

CASE = table8.Case("Who?", ["Voss", "Hale"], list("abcde"), ["x", "x", "y", "z", "w"])


def test_case_has_32_coalitions_and_three_permutations_in_two_positions():
    orders, contexts = CASE.list_orders(), CASE.list_contexts()
    assert (orders[0], orders[5], len(set(contexts))) == ([], [0, 2], 70)
    assert all(sorted(order) == orders[31] != list(order) for order in orders[32:])
    assert contexts[10] == "a\nc\n\nOptions:\nA. Voss\nB. Hale"


def test_summary_of_known_game_has_expected_figures():
    # Unit 2 adds 1, and units 0 and 1, which share a domain, add 3 together.
    game = [(mask >> 2 & 1) + 3 * (mask & 3 == 3) - 3.5 for mask in range(32)]
    margins = np.array([[*game, 0.5, 0.8, 0.2], [*game, -0.4, 0.5, 0.5]])
    figures = table8.summarize_margins([CASE, CASE], margins)
    assert figures == pytest.approx([0.25, 0.2, 0.3, 0.5, 0.75, 0, 1])
    constant_margins = np.array([[*game, 0.5, 0.5, 0.5]] * 4)
    mean, *_, p = table8.run_paired_test(np.tile(margins, (2, 1)), constant_margins)
    assert (mean, p) == pytest.approx((0.25, 2 / 16))


def test_script_resumes_and_prints_same_table(tiny, capsys):
    row = {
        "contexts": [f"Snippet {n}." for n in range(6)],
        "sources": ["www.a.com", "a.com", "b.com", "b.com", "c.com", "d.com"],
        "firstAnswer": "Hale",
        "firstContext": "['A']",
        "secondAnswer": "Voss",
        "secondContext": "['F']",
        "correctAnswer": "Voss",
    }
    file = Path("qacc.json")
    file.write_text(json.dumps([row | {"question": question} for question in ("Who?", "Whom?")]))
    case = table8.select_cases(file, 2)[0]
    assert case.answers == ["Voss", "Hale"] and case.units[2] == "Snippet 2. Snippet 3."
    command = [str(file), "--questions=2", "--models", str(tiny("llama")), str(tiny("qwen2"))]
    printed = [(table8.main(command), capsys.readouterr().out) for _ in range(2)]
    assert printed[0] == printed[1] and "2 questions, 2 with units of one domain" in printed[0][1]
