"""The paper's experiments, run with this library: ``python -m pqeid.reproduce --help``."""
