"""Generate the synthetic starter set. `python data/world.py` writes `starter.jsonl`."""

import json
import random
from itertools import cycle, permutations
from pathlib import Path
from typing import Any, NamedTuple

TOWNS = (
    "Orrin Belmar Tavish Kessel Dunlow Harrow Ilsby Marden Norwick Pellam Quarrel Rusk Selby "
    "Thorne Ulver Varn Wexley Yarrow Ashmere Brindle"
)
GIVEN_NAMES = "Mara Tobin Elsa Corin Nadia Piet Sable Hugo Lena Osric"
FAMILY_NAMES = "Voss Hale Quill Brandt Ferrow Lisle Okoro Stroud Imber Renn Calder Dray"
CAPTAIN_NAMES = "Tarn Wick Sorrel Maddox Jory Penn Ashby Crane Gault Heddle"
KINDS = ("single", "redundant", "two_hop", "conflicting", "copied")
SITES = ("valley-gazette.example", "river-almanac.example", "town-archive.example")


class Topic(NamedTuple):
    question: str
    templates: tuple[str, str]
    answers: tuple[str, ...] = ()  # If empty, the answers are generated names of people.


TOPICS = (
    Topic(
        "Who built the {town} bridge?",
        ("{answer} built the {town} bridge.", "The bridge at {town} is the work of {answer}."),
    ),
    Topic(
        "Who founded the {town} library?",
        ("{answer} founded the {town} library.", "{town} owes its library to {answer}."),
    ),
    Topic(
        "Who painted the mural in {town}?",
        ("{answer} painted the mural in {town}.", "The {town} mural is a painting by {answer}."),
    ),
    Topic(
        "In what year did the {town} mill open?",
        ("The {town} mill opened in {answer}.", "Milling began at {town} in {answer}."),
        tuple(str(year) for year in range(1803, 1900, 7)),
    ),
    Topic(
        "What does {town} export?",
        ("{town} exports {answer}.", "Barges leave {town} loaded with {answer} for export."),
        ("copper", "wool", "honey", "slate", "cider", "linen", "salt", "timber"),
    ),
    Topic(
        "Which animal is on the flag of {town}?",
        ("The flag of {town} shows the {answer}.", "{town} has the {answer} on its banner."),
        ("heron", "badger", "fox", "pike", "stag", "raven", "hare", "lynx"),
    ),
)
DISTRACTORS = (
    "The market in {town} is held on Fridays.",
    "Fog covers {town} for most of November.",
    "The road to {town} floods every spring.",
)

PARAGRAPH_KINDS = ("single", "redundant", "two_hop", "copied")
# Each style has an opening, and the formats of a statement and of the separator between two.
RESPONSE_STYLES = (
    ("", "{statement} [{number}].", " "),
    ("Here is what the sources say:\n\n", "- {statement} [{number}]", "\n"),
    ("## {town}\n\n", "{statement} (Passage {number}).", "\n\n"),
    ("", "{position}. {statement} [{number}].", "\n"),
    ("Based on the passages: ", "{statement}.", " "),
)
# Fixed, so that the paragraph records do not move any other record to another split.
PARAGRAPH_SPLITS = ("train",) * 16 + ("dev",) * 4 + ("test",) * 10


def _format_fact(topic: Topic, town: str, answer: str, template_index: int = 0) -> str:
    return topic.templates[template_index].format(town=town, answer=answer)


def _sample_answers(topic: Topic, rng: random.Random) -> list[str]:
    """Return four distinct answers to `topic`."""
    names = zip(
        rng.sample(GIVEN_NAMES.split(), 4), rng.sample(FAMILY_NAMES.split(), 4), strict=True
    )
    return rng.sample(topic.answers or [f"{given} {family}" for given, family in names], 4)


def _create_record(kind: str, topic: Topic, town: str, rng: random.Random) -> dict[str, Any]:
    answer, conflicting_answer, *other_answers = _sample_answers(topic, rng)
    other_towns = rng.sample([name for name in TOWNS.split() if name != town], 2)
    question = topic.question.format(town=town)
    first_site, second_site, third_site = rng.sample(SITES, 3)
    units: list[dict[str, Any]] = [
        {"id": "a", "text": _format_fact(topic, town, answer), "source": first_site}
    ]
    if kind == "redundant":
        units.append({"text": _format_fact(topic, town, answer, 1), "source": second_site})
    elif kind == "conflicting":
        claim = _format_fact(topic, town, conflicting_answer, 1)
        units.append({"text": f"A rumour says otherwise: {claim}", "source": second_site})
    elif kind == "copied":
        units.append({"text": units[0]["text"], "source": second_site, "derived_from": ["a"]})
    elif kind == "two_hop":
        resident, nonresident = (
            f"Captain {rng.choice(GIVEN_NAMES.split())} {name}"
            for name in rng.sample(CAPTAIN_NAMES.split(), 2)
        )
        question = f"{resident} was born in a valley town. " + topic.question.format(
            town="that town"
        )
        question = question.replace("the that town", "that town's")
        units.append({"text": f"{resident} was born in {town}.", "source": second_site})
        units.append({"text": f"{nonresident} was born in {other_towns[0]}.", "source": third_site})
    for other_town, other_answer in zip(other_towns, other_answers, strict=True):
        units.append({"text": _format_fact(topic, other_town, other_answer, rng.randrange(2))})
    units += [
        {"text": distractor.format(town=town)}
        for distractor in rng.sample(DISTRACTORS, rng.randint(1, 2))
    ]
    rng.shuffle(units)
    return {
        "dataset": "starter",
        "kind": kind,
        "question": question,
        "answer": answer,
        "units": units,
    }


def _format_response(
    statements: list[tuple[str, int]], town: str, style: tuple[str, str, str]
) -> str:
    """Join `statements`, each of which has the number of the unit that it cites."""
    opening, template, separator = style
    return opening.format(town=town) + separator.join(
        template.format(statement=text.removesuffix("."), number=number, position=position)
        for position, (text, number) in enumerate(statements, 1)
    )


def _create_paragraph_record(
    index: int, town: str, split: str, rng: random.Random
) -> dict[str, Any]:
    """Return a record with a logged response that states two or three facts.

    Only test records have a fourth unit, because it doubles the number of removals to label.
    """
    kind = PARAGRAPH_KINDS[index % len(PARAGRAPH_KINDS)]
    # The stride is coprime with the number of pairs, so no two records have the same question.
    topic_pairs = list(permutations(TOPICS, 2))
    topics = topic_pairs[7 * index % len(topic_pairs)]
    answers = [_sample_answers(topic, rng) for topic in topics]
    facts = [_format_fact(topic, town, a[0]) for topic, a in zip(topics, answers, strict=True)]
    captain = f"Captain {rng.choice(CAPTAIN_NAMES.split())}"
    third_unit = {
        "single": rng.choice(DISTRACTORS).format(town=town),
        "redundant": _format_fact(topics[0], town, answers[0][0], 1),
        "two_hop": f"{captain} was born in {town}.",
        "copied": facts[0],
    }[kind]
    units = [*facts, third_unit]
    if split == "test":
        other_town = rng.choice([name for name in TOWNS.split() if name != town])
        units.append(_format_fact(topics[1], other_town, answers[1][1]))
    rng.shuffle(units)
    stated_facts = [
        facts[0].replace(answers[0][0], f"**{answers[0][0]}**") if index % 2 else facts[0],
        _format_fact(topics[1], town, answers[1][0], rng.randrange(2)),
    ]
    statements = [(text, units.index(f) + 1) for text, f in zip(stated_facts, facts, strict=True)]
    record: dict[str, Any] = {"dataset": "starter-paragraphs", "split": split, "kind": kind}
    question = " ".join(
        topic.question.format(town="that town").replace("the that town", "that town's")
        for topic in topics
    )
    if kind == "two_hop":
        question = f"{captain} was born in a valley town. {question}"
        statements.insert(0, (third_unit, units.index(third_unit) + 1))
    elif index % 3 == 0:
        record["history"] = [f"I am visiting {town}.", f"What would you like to know about {town}?"]
    else:
        question = " ".join(topic.question.format(town=town) for topic in topics)
    response = _format_response(statements, town, RESPONSE_STYLES[index % len(RESPONSE_STYLES)])
    return record | {"question": question, "response": response, "units": units}


def generate_starter_text() -> str:
    """Return the contents of `starter.jsonl`."""
    rng = random.Random(0)
    subjects = [(topic, town) for town in TOWNS.split() for topic in TOPICS]
    records = [
        {"id": f"starter-{i + 1}"} | _create_record(KINDS[i % len(KINDS)], topic, town, rng)
        for i, (topic, town) in enumerate(subjects)
    ]
    paragraph_rng = random.Random(1)
    for i, (split, town) in enumerate(zip(PARAGRAPH_SPLITS, cycle(TOWNS.split()), strict=False)):
        fields = _create_paragraph_record(i, town, split, paragraph_rng)
        records.append({"id": f"starter-{len(records) + 1}"} | fields)
    return "".join(json.dumps(record) + "\n" for record in records)


if __name__ == "__main__":
    Path(__file__).with_name("starter.jsonl").write_text(generate_starter_text(), encoding="utf-8")
