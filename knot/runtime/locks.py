"""The lock that lets several threads share the frozen models."""

from collections.abc import Callable
from functools import wraps
from threading import RLock

# A tokenizer stores the truncation options of its last call, and loading a model changes global
# state of torch and transformers. Models are shared within the process, so the lock is too.
_MODEL_LOCK = RLock()


def with_model_lock[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a `function` that loads or runs a model or a tokenizer. It is not a generator."""

    @wraps(function)
    def call_locked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _MODEL_LOCK:
            return function(*args, **kwargs)

    return call_locked
