"""Invented questions of the kinds that users' logs have and the benchmarks lack."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from bundled_estimator.facts import TOPICS, format_fact, generate_answer, generate_fact_record
from knot import Record, Unit

# Each line: the answer's kind, a question about {s}, the step to {m}, and the step from {m} to {a}.
_CHAINS = """\
person|Who is the mayor of the town where {s} was born?|{s} was born in {m}.|The mayor of {m} is {a}.
person|Who founded the company that makes the {s} camera?|The {s} camera is made by {m}.|{m} was founded by {a}.
person|Who coaches the club that {s} plays for?|{s} plays for {m} United.|{a} is the coach of {m} United.
place|In which country is the port where the {s} was built?|The {s} was built in the port of {m}.|{m} is a port in {a}.
place|Where did the painter of {s} die?|{s} is a painting by {m}.|{m} died in {a}.
year|When was the school that {s} attended opened?|{s} attended {m} College.|{m} College opened in {a}.
year|In what year did the band that recorded {s} split up?|{s} was recorded by the band {m}.|{m} split up in {a}.
number|How long is the river that feeds Lake {s}?|Lake {s} is fed by the river {m}.|The {m} is {a} miles long.
"""  # noqa: E501
_KNOWN = """\
What is the capital of Japan?|What is the capital of Italy?|What is the capital of Egypt?
Who wrote Hamlet?|Who painted the Mona Lisa?|Who proposed the theory of relativity?
Which planet is closest to the Sun?|What is the largest ocean?|What is the tallest mountain?
How many days are in a week?|How many legs does a spider have?|What colour is a ripe banana?
What language is spoken in Brazil?|What currency is used in Japan?|Which gas do plants absorb?
In what year did the Second World War end?|What is the chemical symbol for gold?
Which continent is Kenya in?|Who was the first person on the Moon?|What do bees make?"""

CaseFactory = Callable[[Random, Sequence[str]], Record]


def create_fact_case(rng: Random, fillers: Sequence[str], *, crowded: bool = False) -> Record:
    distractors = rng.choice([2, 3, 4, 5, 5, 5, 6, 8, 12, 20, 40])
    topic, copies = rng.choice(TOPICS), rng.choice([1, 2, 2, 2, 3])
    return generate_fact_record(
        topic, copies, 14 if crowded else distractors, fillers, rng, crowded=crowded
    )


def create_small_case(rng: Random, fillers: Sequence[str], topic: Sequence[str] = ()) -> Record:
    topic = topic or rng.choice(TOPICS)
    return generate_fact_record(topic, rng.choice([1, 1, 2]), rng.randint(2, 4), fillers, rng)


def create_choice_case(rng: Random, fillers: Sequence[str]) -> Record:
    case = create_small_case(rng, fillers, topic := rng.choice(TOPICS))
    choices = list(
        dict.fromkeys([*case.references, *(generate_answer(topic[0], rng) for _ in range(9))])
    )
    return case.replace(choices=rng.sample(choices[:4], len(choices[:4])))


def create_yes_no_case(rng: Random, fillers: Sequence[str]) -> Record:
    case = create_small_case(rng, fillers, topic := rng.choice(TOPICS))
    fact = next(unit.text for unit in case.passages if unit.origin)
    claim = rng.choice([fact, fact.replace(case.references[0], generate_answer(topic[0], rng))])
    answer = "yes" if claim == fact else "no"
    return case.replace(question=f"Is it true that {claim.rstrip('.')}?", answer=answer)


def create_unanswerable_case(rng: Random, fillers: Sequence[str]) -> Record:
    case = generate_fact_record(rng.choice(TOPICS), 0, rng.randint(1, 6), fillers, rng)
    return case.replace(answer=None)


def create_known_answer_case(rng: Random, fillers: Sequence[str]) -> Record:
    question = rng.choice(_KNOWN.replace("\n", "|").split("|"))
    units = [Unit(text=text) for text in rng.sample(fillers, rng.randint(1, 4))]
    return Record(question=question, units=units)


def create_two_hop_case(rng: Random, fillers: Sequence[str]) -> Record:
    kind, question, first, second = rng.choice(_CHAINS.splitlines()).split("|")
    links = [
        {
            "s": generate_answer("place", rng),
            "m": generate_answer("place", rng),
            "a": generate_answer(kind, rng),
        }
        for _ in range(rng.randint(2, 3))
    ]
    units = [
        Unit(text=format_fact(step, **link), origin="fact" if link is links[0] else None)
        for link in links
        for step in (first, second)
    ]
    units += [Unit(text=text) for text in rng.sample(fillers, rng.randint(0, 1))]
    rng.shuffle(units)
    return Record(question=question.format(**links[0]), answer=links[0]["a"], units=units)


# A maker takes a seeded generator, and unrelated sentences to use as distractors.
CASE_FACTORIES: dict[str, CaseFactory] = {
    "short": create_fact_case,
    "crowded": partial(create_fact_case, crowded=True),
    "long": create_small_case,
    "choice": create_choice_case,
    "polar": create_yes_no_case,
    "unanswerable": create_unanswerable_case,
    "known": create_known_answer_case,
    "chain": create_two_hop_case,
}
