"""Import a user's function, and fingerprint its source."""

import sys
from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from knot.errors import KnotError, redact_secrets, summarize_error
from knot.runtime.storage import hash_files

# Python imports a module once, so later jobs of a sweep would not find it among the new modules.
_imported_files: set[Path] = set()


def load_function(spec: str, option: str = "teacher.function") -> tuple[Any, str]:
    """Return the object that `spec` names, and a fingerprint of its source.

    Args:
        spec: `FILE.py:NAME` or `MODULE:NAME`. The fingerprint covers that module and the files
            that it imports from its directory and subdirectories.
        option: the option that holds `spec`, for error messages.
    """
    location, _, attribute = spec.rpartition(":")
    if not (location and attribute):
        raise KnotError(f"{option} must be FILE.py:NAME or MODULE:NAME, got {spec!r}")
    path, is_file = Path(location).expanduser().absolute(), location.endswith(".py")
    if is_file and not path.is_file():
        raise KnotError(f"no file {location}")
    sys.path.insert(0, str(path.parent))
    old_modules, arguments, sys.argv = set(sys.modules), sys.argv, [location]
    try:
        with redirect_stdout(sys.stderr):
            module = import_module(path.stem if is_file else location)
        source = Path(str(module.__file__)).resolve()
        if is_file and source != path.resolve():
            raise KnotError(f"another module is already called {path.stem}; rename the file")
        function = attrgetter(attribute)(module)
    except (Exception, SystemExit) as error:
        problem = redact_secrets(f"{type(error).__name__}: {summarize_error(error)}")
        raise KnotError(f"cannot load {spec}: {problem}") from None
    finally:
        sys.argv = arguments
    for name in set(sys.modules) - old_modules:
        if file := getattr(sys.modules[name], "__dict__", {}).get("__file__"):
            _imported_files.add(Path(file).resolve())
    directory = source.parents[0 if is_file else location.count(".")]
    project_files = {
        file
        for file in _imported_files
        if file.is_relative_to(directory) and "site-packages" not in file.parts and file.is_file()
    }
    return function, hash_files(sorted({source, *project_files}))
