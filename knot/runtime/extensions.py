"""A user's own classes and functions: resolving a `_target_`, and fingerprinting the object."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

lazy from hydra.utils import get_object, instantiate

from knot.errors import KnotError, summarize_error
from knot.runtime.storage import hash_values


def resolve_target(target: Mapping[str, Any]) -> partial[Any]:
    """Import `target["_target_"]` and bind the other entries as its keyword arguments.

    This runs code. Call it only on a config that the user supplied, never on one from a model file.
    """
    # The `knot` script, unlike `python train.py`, does not search the working directory.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        get_object(target["_target_"])
        factory: partial[Any] = instantiate(dict(target), _partial_=True, _convert_="all")
    except Exception as error:
        cause = summarize_error(error.__cause__ or error)
        raise KnotError(f"cannot load _target_ {target['_target_']}: {cause}") from None
    return factory


def instantiate_target(target: Mapping[str, Any]) -> Any:
    """Return the result of calling the class or function that `target` names."""
    factory = resolve_target(target)
    try:
        return factory()
    except TypeError as error:
        raise KnotError(f"cannot call {target['_target_']}: {summarize_error(error)}") from None


def to_target(extension: object) -> dict[str, Any]:
    """Return the dotted name of a class, a function or an instance's class, as a `_target_`.

    The keyword arguments of a `functools.partial` are included.
    """
    if isinstance(extension, partial):
        return to_target(extension.func) | _select_plain_values(extension.keywords)
    definition: Any = extension if hasattr(extension, "__qualname__") else type(extension)
    return {"_target_": f"{definition.__module__}.{definition.__qualname__}"}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def _select_plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_plain(value)}


def _select_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}


def _describe_function(function: Callable[..., Any]) -> list[Any]:
    """Describe a function by its bytecode, which a notebook has even where it has no source."""
    code = function.__code__
    constants = [value for value in code.co_consts if not inspect.iscode(value)]
    variables = inspect.getclosurevars(function)
    return [
        code.co_code.hex(),
        code.co_names,
        [value for value in constants if _is_plain(value)],
        _select_scalars({**variables.globals, **variables.nonlocals}),
        [value for value in function.__defaults__ or () if _is_plain(value)],
    ]


def hash_extension(extension: object) -> str:
    """Fingerprint the code and the scalar parameters of a user's class, function or instance.

    A run directory includes this, so that an edited extension does not return the old results.
    """
    if isinstance(extension, partial):
        return hash_values(to_target(extension), hash_extension(extension.func))
    if inspect.ismethod(extension):
        return hash_values(hash_extension(extension.__self__), extension.__name__)
    members = [extension]
    attributes = {}
    if not inspect.isfunction(extension):
        members = list(vars(extension if inspect.isclass(extension) else type(extension)).values())
        if not inspect.isclass(extension):
            attributes = _select_scalars(getattr(extension, "__dict__", {}))
    functions = []
    for function in filter(inspect.isfunction, members):
        with suppress(ValueError):  # A closure variable that is not assigned yet.
            functions.append(_describe_function(function))
    return hash_values(to_target(extension), attributes, functions)
