"""Tokenization, sentence splitting, BM25 and the response parser."""
