import doctest
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs/pqeid.md"


@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
def test_manual_examples_pass_doctest():
    failed, attempted = doctest.testfile(str(MANUAL), module_relative=False, encoding="utf-8")
    assert attempted > 0
    assert failed == 0
