"""Sequence classifiers in plain torch, which start and run faster than those of transformers."""
