"""Distributed context, run directories, storage and Hub access."""
