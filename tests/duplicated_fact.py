"""A fact stated twice, and unrelated units, for tests of the bundled estimator."""

from itertools import product

QUESTION, RESPONSE = "Which team does Pia Lund coach?", "the Harbor Otters"
COPIES = [
    "Pia Lund coaches the Harbor Otters.",
    "The Harbor Otters hired Pia Lund as their trainer.",
]
DISTRACTORS = [
    f"The {thing} of {town} {event}."
    for town, thing, event in product(
        ["Ardent", "Brill", "Corvo", "Dunmere", "Essel", "Farrow", "Glen", "Holm"],
        ["library", "ferry", "school", "market", "theatre", "bakery", "station"],
        ["closed in May", "was repainted", "has a new roof", "is very old", "opens at nine"],
    )
]
