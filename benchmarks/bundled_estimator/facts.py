"""Invented facts, stated once or twice in different words, among distractors."""

from collections.abc import Sequence
from random import Random

from knot import Record, Unit

# Each line: the kind of answer, a question about {s}, and three ways to state the answer {a}.
_TOPICS = """\
person|Who designed the {s} lighthouse?|{a} designed the {s} lighthouse.|The lighthouse at {s} was drawn up by the architect {a}.|Plans for the {s} lighthouse came from {a}.
person|Who wrote the novel {s}?|{a} wrote the novel {s}.|{s} is a book by {a}.|The author of {s} is {a}.
person|Who discovered the comet {s}?|The comet {s} was discovered by {a}.|{a} was the first to spot {s}, a faint comet.|Astronomers credit {a} with finding {s}.
person|Who is the chief executive of {s}?|{a} is the chief executive of {s}.|{s} is run by its CEO, {a}.|The board of {s} put {a} in charge of the company.
person|Who composed the opera {s}?|{a} composed the opera {s}.|The music of {s} was written by {a}.|{s}, an opera in three acts, is the work of {a}.
person|Who won the {s} marathon?|{a} won the {s} marathon.|First place in the marathon at {s} went to {a}.|The {s} marathon ended in victory for {a}.
person|Who invented the {s} engine?|{a} invented the {s} engine.|The {s} engine is an invention of {a}.|It was {a} who devised and patented the {s} engine.
person|Who directed the film {s}?|{a} directed the film {s}.|{s} is a movie made by the director {a}.|The director of {s} was {a}.
place|What is the capital of {s}?|The capital of {s} is {a}.|{a} is the seat of government of {s}.|{s} is governed from its capital city, {a}.
place|Where was Doctor {s} born?|Doctor {s} was born in {a}.|{a} is the birthplace of Doctor {s}.|A native of {a}, Doctor {s} later moved abroad.
place|Where is {s} Systems based?|{s} Systems is based in {a}.|The head office of {s} Systems stands in {a}.|{a} is home to the headquarters of {s} Systems.
place|Which river flows through {s}?|The river {a} flows through {s}.|{s} lies on both banks of the {a}.|The {a} runs through the middle of {s}.
place|In which city was the {s} treaty signed?|The {s} treaty was signed in {a}.|Delegates met in {a} to sign the Treaty of {s}.|{a} hosted the signing of the {s} treaty.
place|What is the highest mountain in {s}?|The highest mountain in {s} is Mount {a}.|No peak in {s} is taller than Mount {a}.|Mount {a} is the tallest summit of {s}.
year|When was {s} University founded?|{s} University was founded in {a}.|The year {a} saw the establishment of {s} University.|{s} University dates from {a}.
year|In what year did the {s} tunnel open?|The {s} tunnel opened in {a}.|Traffic first passed through the {s} tunnel in {a}.|{a} was the opening year of the tunnel at {s}.
year|When did the ship {s} sink?|The ship {s} sank in {a}.|In {a} the {s} went down in a storm.|The {s} was lost at sea in {a}.
year|When did Queen {s} die?|Queen {s} died in {a}.|The death of Queen {s} came in {a}.|In {a}, Queen {s} passed away.
number|How many people live in {s}?|{a} people live in {s}.|{s} has a population of {a}.|The last census counted {a} residents in {s}.
number|How tall is the {s} tower?|The {s} tower is {a} metres tall.|The {s} tower rises to a height of {a} metres.|At {a} metres, the tower of {s} dominates the skyline.
number|How much does the {s} plan cost?|The {s} plan costs {a} dollars.|The price of the {s} plan is {a} dollars.|Customers pay {a} dollars for the {s} plan.
number|Which port does the {s} service use?|The {s} service uses port {a}.|By default {s} listens on port {a}.|Connections to the {s} service go to port {a}.
number|What is the access code of the {s} vault?|The access code of the {s} vault is {a}.|To open the {s} vault, enter {a}.|{a} is the code that unlocks the {s} vault.
material|What is the {s} statue made of?|The {s} statue is made of {a}.|The sculptor fashioned the {s} statue from {a}.|{a} is the material of the statue at {s}.
material|What is mined at {s}?|{a} is mined at {s}.|The mines of {s} produce {a}.|Miners at {s} dig for {a}.
colour|What colour is the {s} flag?|The {s} flag is {a}.|{s} flies a plain {a} banner.|{a} is the colour of the flag of {s}.
language|What language is spoken in {s}?|{a} is spoken in {s}.|The people of {s} speak {a}.|{s} has {a} as its official language.
instrument|Which instrument does {s} play?|{s} plays the {a}.|{s} is known as a performer on the {a}.|The {a} is the instrument of {s}.
"""  # noqa: E501
_LISTED = {
    "material": "bronze copper marble granite silver tin iron jade quartz limestone",
    "colour": "red green blue yellow purple orange white black crimson grey",
    "language": "French Spanish Dutch Greek Polish Arabic Swedish Hindi Turkish Welsh",
    "instrument": "cello violin flute harp trumpet piano oboe guitar clarinet banjo",
}
_GIVEN = "Anna Boris Clara David Elena Farid Grace Henry Ines Jonas Keiko Luis Maya Noah Olga Ravi"
_STARTS = "Al Bran Cal Dor El Fen Gar Hal Ith Kel Lor Mar Nor Os Pel Ros Sel Tar Ul Vel Wes Zan"
_ENDS = "a bury dale den ford gard ia is ley mont more on ova ric sen ton vik well wick"
_IRRELEVANT_SENTENCES = (
    "{s} is often mentioned in travel guides.",
    "Little was written about {s} before the war.",
    "A recent exhibition showed old photographs of {s}.",
    "The name {s} is of uncertain origin.",
    "The weather was mild that spring.",
    "Bread is baked from flour, water and yeast.",
    "The committee meets on the first Monday of each month.",
    "Many birds fly south for the winter.",
)
TOPICS = [line.split("|") for line in _TOPICS.splitlines()]


def _generate_name(rng: Random) -> str:
    return rng.choice(_STARTS.split()) + rng.choice(_ENDS.split())


def generate_answer(kind: str, rng: Random) -> str:
    by_kind = {
        "person": f"{rng.choice(_GIVEN.split())} {_generate_name(rng)}",
        "place": _generate_name(rng),
        "year": str(rng.randint(1600, 2020)),
        "number": str(rng.randint(40, 9999)),
    }
    return by_kind.get(kind) or rng.choice(_LISTED[kind].split())


def format_fact(wording: str, s: str, a: str, m: str = "") -> str:
    text = wording.format(s=s, a=a, m=m)
    return text[0].upper() + text[1:]


def generate_fact_record(
    topic: Sequence[str],
    copies: int,
    distractors: int,
    fillers: Sequence[str],
    rng: Random,
    *,
    crowded: bool = False,
) -> Record:
    """Return a question whose units of origin `fact` state its answer.

    A distractor is an aside, one of `fillers`, or a fact of any topic about something else. In a
    `crowded` case most are of the same topic, as the best of several hundred would be.
    """
    kind, question, *wordings = topic
    subject, answer = _generate_name(rng), generate_answer(kind, rng)
    units = [
        Unit(text=format_fact(wording, subject, answer), origin="fact")
        for wording in rng.sample(wordings, copies)
    ]
    weights = [rng.random() ** 2 + 4 * (crowded and i == 0) for i in range(4)]
    while len(units) < copies + distractors:
        other_kind, _, *others = rng.choice(TOPICS)
        [text] = rng.choices(
            [
                format_fact(rng.choice(wordings), _generate_name(rng), generate_answer(kind, rng)),
                format_fact(
                    rng.choice(others), _generate_name(rng), generate_answer(other_kind, rng)
                ),
                rng.choice(fillers),
                irrelevant_sentence := rng.choice(_IRRELEVANT_SENTENCES).format(s=subject),
            ],
            weights,
        )
        unrelated = text == irrelevant_sentence or subject not in text
        if unrelated and answer.lower() not in text.lower() and Unit(text=text) not in units:
            units.append(Unit(text=text))
    rng.shuffle(units)
    return Record(dataset="facts", question=question.format(s=subject), answer=answer, units=units)
