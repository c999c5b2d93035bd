from llmx import select_split


def test_split_keeps_the_answers_to_a_question_together_and_omits_synthetic_rows():
    rows = [
        {"subset": subset, "question": f"{subset} {number}?", "model": model}
        for subset in ("NQ", "BIOASK", "20_duplicate")
        for number in range(4)
        for model in "abc"
    ]
    dev, test = (select_split(rows, split) for split in ("dev", "test"))
    assert len(dev) == len(test) == 12 and select_split(rows, "all") == rows[:24]
    assert {row["question"] for row in dev}.isdisjoint(row["question"] for row in test)
