"""File readers, column mapping, benchmarks and splits."""
