"""Decide whether two answers assert the same thing (A.5)."""
