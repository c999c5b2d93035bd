"""The network, its heads and its serialization (3.2-3.5, B)."""
