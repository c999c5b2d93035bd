"""Regular expressions that are compiled on first use, which keeps the package cheap to import."""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self._arguments = (pattern, flags)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(re.compile(*self._arguments), name)
        setattr(self, name, attribute)
        return attribute


def compile_lazily(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Return a proxy for `re.compile(pattern, flags)` that compiles it on first use."""
    return cast("re.Pattern[str]", _LazyPattern(pattern, flags))
