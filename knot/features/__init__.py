"""Frozen encoders, lexical features and response features."""
