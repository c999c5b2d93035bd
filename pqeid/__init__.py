"""PQ-EID: exact interactions between pieces of evidence, their provenance, and certified signs."""

from pqeid.audits import Audit, Spread, audit
from pqeid.bounds import Sampled, WorstCase, shapley_intervals
from pqeid.calibration import calibrate_threshold
from pqeid.certificates import CONDITION, Abstention, Certificate, certify, edit_radius
from pqeid.games import count_calls, count_coalitions, dividends, tabulate
from pqeid.indices import (
    banzhaf,
    banzhaf_interactions,
    interaction_mass,
    shapley,
    shapley_interactions,
    shapley_taylor,
)
from pqeid.partitions import Family, group_by, quotient
from pqeid.passages import Passage, registered_domain
from pqeid.plan import Plan, TooManyCallsError, plan_audit
from pqeid.prov import read_prov, write_prov
from pqeid.provenance import link
from pqeid.search import Linkage
from pqeid.transform import inverse_mobius, mobius

__all__ = [
    "CONDITION",
    "Abstention",
    "Audit",
    "Certificate",
    "Family",
    "Linkage",
    "Passage",
    "Plan",
    "Sampled",
    "Spread",
    "TooManyCallsError",
    "WorstCase",
    "audit",
    "banzhaf",
    "banzhaf_interactions",
    "calibrate_threshold",
    "certify",
    "count_calls",
    "count_coalitions",
    "dividends",
    "edit_radius",
    "group_by",
    "interaction_mass",
    "inverse_mobius",
    "link",
    "mobius",
    "plan_audit",
    "quotient",
    "read_prov",
    "registered_domain",
    "shapley",
    "shapley_interactions",
    "shapley_intervals",
    "shapley_taylor",
    "tabulate",
    "write_prov",
]
