"""Implementations of the `Engine` protocol. `factory.create_engine` selects one for a model."""
