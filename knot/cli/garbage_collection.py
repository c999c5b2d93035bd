"""The garbage collector's settings for a command's process."""

import gc

_ALLOCATION_THRESHOLD = 20_000


def reduce_collection_frequency() -> None:
    """At the default threshold, collections take a quarter of the time of importing Lightning."""
    gc.set_threshold(_ALLOCATION_THRESHOLD)
