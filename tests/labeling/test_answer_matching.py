import json
import time
from pathlib import Path

import pytest
from scripted import Scripted

from knot.config import DEFAULT_ENTAILMENT_MODEL
from knot.errors import KnotError
from knot.labeling.answer_matching.entailment import EntailmentModel
from knot.labeling.answer_matching.language import detect_language
from knot.labeling.answer_matching.matcher import AnswerMatcher, JudgeOnlyMatcher
from knot.records import Record
from knot.text.options import parse_option

WHO = "Who built the Orrin bridge?"
WHICH = "Which town is older, Orrin or Belmar?"
WHY = "Why did the mill close?"
REASON = "The mill shut because the river ran out of water."
OTHER_REASONS = [
    "It ceased operating since the river dried up.",
    "The mill shut because the owner ran out of money.",
]
PARTIES = ("tenant", "landlord")
DEV_PAIRS = Path(__file__).parents[2] / "benchmarks" / "answer_matching_pairs" / "dev.jsonl"
RULES = AnswerMatcher(entailment=None)


@pytest.fixture(scope="module")
def matcher():
    return AnswerMatcher()


@pytest.fixture
def model_batches(monkeypatch):
    """The number of pairs in each call of the NLI model."""
    sizes, run_model = [], EntailmentModel._run_model

    def record_batch(self, pairs):
        sizes.append(len(pairs))
        return run_model(self, pairs)

    monkeypatch.setattr(EntailmentModel, "_run_model", record_batch)
    return sizes


def has_changed(matcher, question, response, answer):
    return matcher.changed(Record(question=question), response, [answer])[0]


@pytest.mark.parametrize(
    ("first", "second", "question", "is_equivalent"),
    [
        ("Mara Voss.", "mara voss", WHO, True),
        ("Voss", "Mara Voss", WHO, True),
        ("The Orrin bridge was built by Mara Voss.", "Mara Voss", WHO, True),
        (
            "The Orrin bridge was built by Mara Voss.",
            "Mara Voss built the Orrin bridge.",
            WHO,
            True,
        ),
        ("The Orrin bridge was built by Voss.", "The Orrin bridge was built by Hale.", WHO, False),
        ("Mara Voss", "Mara Hale", WHO, False),
        ("It was not Mara Voss.", "Mara Voss", WHO, False),
        ("the Orrin bridge", "The Orrin bridge was built by Voss.", WHO, False),
        ("", "Mara Voss", WHO, False),
        ("unanswerable", "I don't know.", WHO, True),
        ("1,000 feet", "1000", "How long?", True),
        ("1.5", "15", "How long?", False),
        ("4 May 1820", "5 May 1820", "When?", False),
        ("Yes, it is.", "yes", "Is it?", True),
        ("No, it is yes only in May.", "yes", "Is it?", False),
        ("Orrin", "Belmar", WHICH, False),
        ("Orrin is older than Belmar.", "Orrin", WHICH, True),
        ("Orrin is older than Belmar.", "Belmar", WHICH, False),
        ("Orrin is older than Belmar.", "Belmar is older than Orrin.", WHICH, False),
        ("北京", "首都是北京", "首都是哪里", True),
        ("北京", "南京", "首都是哪里", False),
        ("5", "5 million", "How many?", False),
        ("3-2", "2-3", "What was the score?", False),
        ("5 am", "5 pm", "When?", False),
        ("Charles I", "Charles II", "Who ruled?", False),
        ("non-toxic paint", "toxic", "What was used?", False),
        ("UN", "the United Nations", "Who?", True),
        ("15", "1 to 5", "How many?", False),
        (
            "Voss, though the date is not mentioned.",
            "Hale, but the year is not specified.",
            WHO,
            False,
        ),
        ("Voss built it, though the date is not mentioned.", "Voss built it.", WHO, True),
        ("I'm sorry, but the context does not say.", "Unknown", WHO, True),
        ("O+", "O-", "Which type?", False),
        ("$5", "€5", "How much?", False),
        ("$5", "5", "How much?", True),
        ("< 5 mg", "> 5 mg", "How much?", False),
        ("Python 3.10", "Python 3.1", "Which?", False),
        ("West Virginia", "Virginia", "Where?", False),
        ("before 1990", "1990", "When?", False),
        ("twenty-one", "21", "How many?", True),
        ("twenty one", "twenty", "How many?", False),
        ("vitamin A", "vitamin C", "What is lacking?", False),
    ],
)
def test_answers_are_equivalent_if_neither_changes_the_other(
    first, second, question, is_equivalent
):
    changes = [has_changed(RULES, question, *pair) for pair in ((first, second), (second, first))]
    assert (not any(changes)) is is_equivalent


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("How far?", "3.5 km", "3,500 metres"),
        ("How many cells?", "4.2 \u00d7 10^5", "420,000"),
        ("How wide?", "2e-3 m", "2 mm"),
        ("How large was the rise?", "75 basis points", "0.75 percentage points"),
        ("What dose?", "500 mcg", "0.5 mg"),
        ("How far?", "10 nautical miles", "18.52 km"),
        ("When is it open?", "Tuesday and Sunday", "Sundays & Tuesdays"),
        ("How long?", "90 minutes", "1 hour 30 minutes"),
        ("How tall?", "300 m (984 ft)", "three hundred meters"),
        ("How much?", "€3.4bn", "3.4 billion euros"),
        ("How cold?", "\u20137 °C", "minus seven degrees Celsius"),
        ("When?", "1902-07-14", "July 14th, 1902"),
        ("When?", "14/07/1902", "14 Jul 1902"),
        ("When?", "17:45", "5:45 p.m."),
        ("When?", "1914\u201318", "between 1914 and 1918"),
        ("Wie schwer ist das Paket?", "2,5 kg", "2.500 Gramm"),
        ("Wann wurde die Schule gegründet?", "3. Mai 1950", "03.05.1950"),
        ("Which languages?", "Greek, Thai and Urdu", "- Urdu\n- Greek\n- Thai"),
        (WHO, "Dr. Ida Kern [4]", "<think>Passage 3 names her.</think>**I. Kern** [3]"),
    ],
)
def test_rules_match_other_notations(question, first, second):
    assert not has_changed(RULES, question, first, second)
    assert not has_changed(RULES, question, second, first)


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("How cold?", "\u20137", "7"),
        ("How far?", "40 miles", "40 km"),
        ("How many?", "at least 200", "fewer than 200"),
        ("Which rating?", "AA+", "The rating is AA-."),
        ("Which blood group?", "B+", "AB+"),
        ("Which command?", "Run `pkg purge`.", "Run `pkg remove`."),
        ("Which flag?", "Use `sync -r`.", "Use `sync -R`."),
        ("When?", "300 BC", "AD 300"),
        ("When?", "14 July 1902", "14 June 1902"),
        ("Ist der Weg frei?", "Der Weg ist frei.", "Der Weg ist nicht frei."),
        ("Le parc est-il ouvert ?", "Oui", "Il n'est pas ouvert."),
        ("这家店营业吗", "营业", "不营业"),
        ("Работает ли аптека ночью?", "Да", "Нет"),
    ],
)
def test_rules_detect_conflicts(question, first, second):
    assert has_changed(RULES, question, first, second)
    assert has_changed(RULES, question, second, first)


@pytest.mark.parametrize(
    ("question", "detailed", "vague"),
    [
        ("When?", "14 July 1902", "1902"),
        (WHO, "It was built by the mason Ida Kern.", "It was built by a mason."),
        ("Can I return it?", "Yes, you can return it within 60 days.", "Yes, you can return it."),
        (
            "How are wages paid?",
            "Wages are paid to a bank account every Friday. Wages are not paid in cash.",
            "Wages are not paid in cash.",
        ),
        ("Why?", "The mill closed after a flood and a strike.", "The mill closed after a flood."),
    ],
)
def test_lost_detail_is_a_change_and_added_detail_is_not(matcher, question, detailed, vague):
    assert has_changed(matcher, question, detailed, vague)
    assert not has_changed(matcher, question, vague, detailed)


def test_table_cells_are_compared_with_their_row_and_column(matcher):
    table = "| Ferry | Fare | Seats |\n|---|---|---|\n| Gull | $9 | 40 |\n| Tern | $12 | 85 |"
    prose = "The Gull costs ${} and has 40 seats. The Tern costs ${} and has 85 seats."
    answers = [prose.format(9, 12), prose.format(12, 9)]
    assert matcher.changed(Record(question="Compare the ferries."), table, answers) == [False, True]


def test_reworded_paragraph_changes_only_if_a_fact_does(matcher):
    response = "The court dismissed the appeal. It ordered the tenant to pay the costs."
    answers = [f"The appeal was thrown out, and the {p} must cover the costs." for p in PARTIES]
    assert matcher.changed(Record(question="What was decided?"), response, answers) == [False, True]


@pytest.mark.parametrize(
    ("question", "response", "answer"),
    [
        (
            "How many seats does the license include?",
            "Seats: up to 40.",
            "It allows up to 40 seats.",
        ),
        ("Where does Kern live?", "Kern resides in Ghent.", "Ida Kern lives in Ghent."),
        (WHO, "The builder was Mara Voss.", "Mara Voss."),
        (WHY, REASON, OTHER_REASONS[0]),
    ],
)
def test_unrelated_sentence_does_not_turn_an_answer_into_a_change(
    matcher, question, response, answer
):
    additions = ["The flag is green.", "Parking costs $3.", "Dogs are not allowed."]
    answers = [answer, *(f"{answer} {s}" for s in additions), *(f"{s} {answer}" for s in additions)]
    assert not any(matcher.changed(Record(question=question), response, answers))


@pytest.mark.parametrize(
    ("response", "changed"),
    [
        ("The deck is oak. Ping me whenever something else comes up.", False),
        ("**Deck materials**\n\n- The deck is oak.\n- It is oak.", False),
        ("The deck is oak. The piers are granite.", True),
        ("The deck is oak. It came from Norway.", True),
    ],
)
def test_title_and_ungrounded_sign_off_are_not_required(response, changed):
    record = Record(question="What is the deck made of?", units=["Oak deck.", "Granite piers."])
    assert RULES.changed(record, response, ["The deck is oak."]) == [changed]


def test_short_answers_use_only_the_primary_model(monkeypatch):
    names = set()

    def record_name(self, pairs):
        names.add(self._name)
        return [(index, (0.0, 1.0)) for index in range(len(pairs))]

    monkeypatch.setattr(EntailmentModel, "_run_model", record_name)
    assert has_changed(AnswerMatcher(), "What was the cargo?", "timber", "a barge full of wool")
    assert names == {DEFAULT_ENTAILMENT_MODEL}


def test_answer_that_names_no_option_gets_the_option_that_it_entails(matcher):
    choices = ["The battery is empty", "The tire is flat", "The road is closed"]
    record = Record(question="Why did the car stop?", choices=choices, answer="A")
    answers = ["It has run out of electric charge.", "Nobody is allowed to drive on that street."]
    assert matcher.changed(record, "A", answers) == [False, True]
    assert matcher.correct(record, answers) == [True, False]


def test_sentence_that_picks_an_alternative_equals_its_name(matcher):
    assert not has_changed(matcher, WHICH, "Orrin", "Orrin was founded first.")
    assert not has_changed(matcher, WHICH, "Orrin was founded first.", "Orrin")
    assert has_changed(matcher, WHICH, "Orrin was founded first.", "Belmar")


def test_shared_leading_yes_does_not_hide_a_change(matcher):
    response = "Yes, you can exchange it for any other size."
    assert has_changed(matcher, "Can I exchange it?", response, "Yes, but only for a voucher.")


@pytest.mark.parametrize(
    ("response", "answer", "changed"),
    [
        ("Returns take 45 days. The warranty lasts two years.", "Returns take 45 days.", True),
        ("Red, blue", "Red", True),
        ("Red and blue", "blue", True),
        ("Returns take 45 days. I hope that helps!", "Returns take 45 days.", False),
        ("Coconut Cove, Florida", "Coconut Cove", False),
        ("I couldn't find that.", "I don't know.", False),
    ],
)
def test_lost_statement_or_list_item_is_a_change(response, answer, changed):
    record = Record(question="What?", units=["It is red.", "Or blue.", "In Coconut Cove, Florida."])
    assert RULES.changed(record, response, [answer]) == [changed]


def test_answer_longer_than_the_model_window_is_checked_by_statement(matcher):
    filler = [f"Barge {n} carried grain from the upper valley to the coast." for n in range(80)]
    answers = [" ".join([reason, *filler]) for reason in OTHER_REASONS]
    record = Record(question=WHY)
    assert matcher.changed(record, " ".join([*filler, REASON]), answers) == [False, True]


@pytest.mark.parametrize(
    ("reference", "answer", "is_correct"),
    [
        ("Mara Voss", "It was built by Mara Voss in 1871 [2].", True),
        ("Mara Voss", "Voss", True),
        ("Mara Voss", "Tobin Voss", False),
        ("Mara Voss and Ida Kern", "Mara Voss", False),
        ("The bridge was built by Mara Voss in 1871.", "Mara Voss", True),
        ("The Orrin bridge was built by Mara Voss.", "the Orrin bridge", False),
        ("The bridge was built by Mara Voss in 1871.", "I don't know.", False),
    ],
)
def test_correct_compares_with_the_reference(matcher, reference, answer, is_correct):
    assert matcher.correct(Record(question=WHO, answer=reference), [answer]) == [is_correct]


@pytest.mark.parametrize(
    ("answer", "option"),
    [
        ("B", 1),
        ("(c)", 2),
        ("B. salt and water", 1),
        ("The answer is D.", 3),
        ("Salt.", 0),
        ("I think it is salt and water", 1),
        ("x - 1", 3),
        ("A pinch of sugar", None),
        ("E", None),
        ("Not salt", None),
    ],
)
def test_parse_option_returns_the_option_index(answer, option):
    assert parse_option(answer, ["salt", "salt and water", "x + 1", "x - 1"]) == option


def test_reference_that_is_a_letter_names_the_option_text():
    record = Record(question="Blood group?", choices=["B", "A"], answer="A")
    assert RULES.correct(record, ["B", "A"]) == [True, False]
    assert parse_option("C. elegans", ["C. elegans", "E. coli", "Yeast"]) == 0
    assert parse_option("B-", ["A+", "O+", "B-"]) == 2


def test_judge_receives_only_uncertain_comparisons():
    judge = Scripted(lambda message: "Yes." if "America" in message else "Hmm")
    record = Record(question="Where?", answer="United States")
    answers = ["united states", "America", "Peru", ""]
    assert RULES.correct(record, answers) == [True, False, False, False]
    assert AnswerMatcher(judge).correct(record, answers) == [True, True, False, False]
    assert len(judge.messages) == 2


def test_judge_only_matcher_overrules_the_rules_and_counts_undecided_replies():
    matcher = JudgeOnlyMatcher(Scripted(lambda message: "yes" if "1872" in message else "Hmm"))
    changed = matcher.changed(Record(question="When?"), "1871", ["1871", "1872", "1873"])
    assert (changed, matcher.asked, matcher.undecided) == ([False, False, True], 2, 1)


def test_model_is_not_resolved_until_a_comparison_needs_it():
    matcher = AnswerMatcher(entailment="./no-such-model/a/b")
    assert matcher.describe() == {}
    assert has_changed(matcher, WHO, "Mara Voss", "Tobin Hale")
    with pytest.raises(KnotError, match="cannot load model"):
        matcher.changed(Record(question=WHY), REASON, OTHER_REASONS)


def test_describe_names_the_entailment_model_in_long_style():
    [(role, identity)] = AnswerMatcher(style="long").describe().items()
    assert (role, list(identity)) == ("entailment", ["model", "revision"])
    assert identity["model"] == DEFAULT_ENTAILMENT_MODEL


def test_predictions_are_batched_and_cached_on_disk(tmp_path, model_batches):
    first, second = (AnswerMatcher(cache_dir=tmp_path) for _ in range(2))
    record = Record(question=WHY)
    for matcher in (first, first, second):
        assert matcher.changed(record, REASON, OTHER_REASONS) == [False, True]
    assert model_batches == [2]

    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o500)
    assert first.changed(record, REASON, ["The mill shut after the miller died."]) == [True]
    assert model_batches == [2, 1]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Who built Orrin? Jürgen Müller", "en"),
        ("capital of Peru Lima", "en"),
        ("Wer leitet die Klinik? Eva Roth", "de"),
        ("谁写了这本书 王明", "zh"),
    ],
)
def test_detect_language_returns_the_language_code(text, language):
    assert detect_language(text) == language


@pytest.mark.parametrize("piece", [" ", "1", "1,", "A", "Ab ", "twenty ", "5 km, ", "Ox {} ran. "])
def test_matching_time_is_linear(piece):
    def measure_seconds(count):
        # The two sizes share no sentence, so neither profits from a cache.
        text = "".join(piece.format(index) for index in range(count, 2 * count))
        start = time.process_time()
        has_changed(RULES, WHO, f"Voss {text} left", f"Hale {text} stayed")
        return time.process_time() - start

    measure_seconds(10)  # Loads the unit names and the language detector.
    assert measure_seconds(1200) < 24 * measure_seconds(150) + 0.5


@pytest.mark.slow
def test_error_rate_on_dev_pairs_is_below_five_percent(matcher):
    pairs = [json.loads(line) for line in DEV_PAIRS.read_text(encoding="utf-8").splitlines()][::5]
    error_count = 0
    for pair in pairs:
        record = Record(question=pair["question"], choices=pair.get("choices"))
        [changed] = matcher.changed(record, pair["response"], [pair["answer"]])
        error_count += changed != pair["changed"]
    assert error_count < 0.05 * len(pairs)
