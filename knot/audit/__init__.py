"""The PQ-EID audit of one answer, with a real model."""
