"""Subset sampling and answer-change labels (3.1, A.4, A.5)."""
