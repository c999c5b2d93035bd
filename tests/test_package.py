import re
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_wheel_contains_all_package_files():
    directories = {"knot": "knot", "pqeid": "pqeid", "conf": "knot/conf", "data": "knot/data"}
    for directory in directories:
        shutil.copytree(
            ROOT / directory, Path("source", directory), ignore=shutil.ignore_patterns("__pyc*")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, "source")
    expected = {
        (home / file.relative_to(Path("source", directory))).as_posix()
        for directory, home in directories.items()
        for file in Path("source", directory).rglob("*.*")
    }
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    with zipfile.ZipFile(next(Path("dist").iterdir())) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == expected
        wheel.extractall("site")
    actual = run_python(
        "-c",
        "from knot.runtime.storage import get_package_directory as f; print(f('data'))",
        cwd="site",
    )
    assert Path(actual.strip()) == Path("site/knot/data").resolve()


def test_cli_and_pqeid_import_without_torch():
    code = "import sys, knot.cli, pqeid; print({'torch', 'transformers'} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


def test_packages_have_no_import_cycle():
    uses = defaultdict(set)
    for file in (ROOT / "knot").rglob("*.py"):
        part = file.relative_to(ROOT / "knot").parts[0].removesuffix(".py")
        uses[part] |= set(re.findall(r"from knot\.(\w+)", file.read_text("utf-8"))) - {part}
    TopologicalSorter(uses).prepare()  # Raises on a cycle.
    assert {part for part, used in uses.items() if "cli" in used} == set()
