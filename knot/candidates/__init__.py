"""Candidate units for records that have none: context, retrieval and generation (paper, A.2)."""
