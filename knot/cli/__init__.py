"""The `knot` command: argument parsing, Hydra jobs and sweeps."""

from knot.cli.app import main

__all__ = ["main"]
