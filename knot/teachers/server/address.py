"""A server's URL and its API key."""

import os
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from knot.errors import KnotError

KEY_ADVICE = "put the key in an environment variable, and name that with teacher.api_key_env=NAME"

_KEY_FRAGMENT_LENGTH = 12
_MIN_SECRET_LENGTH = 8


def check_url_has_no_secret(url: str) -> None:
    """Reject a `url` with a password or query, without quoting it. Labels and models store it."""
    if "@" in url or "?" in url or "#" in url:
        raise KnotError(f"base_url may hold no password or query; {KEY_ADVICE}")


def check_url(url: str) -> str:
    """Validate `url`, and return it without a trailing slash or `/chat/completions`."""
    check_url_has_no_secret(url)
    try:
        parts = urlsplit(url := url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise KnotError("base_url must be a URL such as http://localhost:8000/v1")
    return url.rstrip("/").removesuffix("/chat/completions")


def is_openai(url: str) -> bool:
    return urlsplit(url)[:2] == ("https", "api.openai.com")


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


def select_api_key(url: str, api_key: str | None) -> str | None:
    """Return `api_key`, or $OPENAI_API_KEY if `url` is OpenAI's.

    By default the `openai` client would send that variable to any URL.
    """
    key = (api_key or (os.environ.get("OPENAI_API_KEY", "") if is_openai(url) else "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise KnotError("the API key contains a line break or a non-ASCII character")
    return key or None


def read_api_key(variable: str | None) -> str | None:
    """Return the value of the environment variable named `variable`, if one is named."""
    if variable and not os.environ.get(variable):
        # The message omits `variable`, which may be the key itself.
        raise KnotError(f"the variable that teacher.api_key_env names is not set; {KEY_ADVICE}")
    return os.environ[variable] if variable else None


def compile_key_pattern(key: str | None) -> re.Pattern[str]:
    """Return a pattern that matches `key`, or a fragment of it, in a server's response.

    A placeholder key such as "none" or "anything" is an ordinary word, and matches only as the
    value of the Authorization header.
    """
    if not key:
        return re.compile("(?!)")
    if len(key) < _MIN_SECRET_LENGTH or (key.isalpha() and len(key) < _KEY_FRAGMENT_LENGTH):
        return re.compile(re.escape(f"Bearer {key}"))
    starts = range(len(key) - _KEY_FRAGMENT_LENGTH + 1)
    fragments = [key[start : start + _KEY_FRAGMENT_LENGTH] for start in starts]
    return re.compile(f"(?:{'|'.join(map(re.escape, [key, *fragments]))})[\\w-]*")
