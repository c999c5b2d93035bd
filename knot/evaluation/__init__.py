"""Metrics, baselines, live checks and the oracle."""
