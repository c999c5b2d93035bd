"""Unit scores, explanations and risk from a game over removed units."""
