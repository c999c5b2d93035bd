"""Formatting that results, reports and pages share."""

from functools import cache
from typing import Any

lazy from jinja2 import Environment, PackageLoader, StrictUndefined


def round_floats(value: Any) -> Any:
    """Return the JSON `value` with each float rounded to six decimals."""
    if isinstance(value, dict):
        return {name: round_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(round_floats, value))
    return round(value, 6) + 0.0 if isinstance(value, float) else value  # This removes -0.0.


@cache
def get_template_environment(package: str) -> Environment:
    """Return the autoescaping Jinja environment for the directory `templates` of `package`."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    return environment
