import sys

from tqdm import tqdm

from knot.runtime.progress import create_progress_bar


def test_log_line_does_not_draw_delayed_progress_bar(capsys):
    with create_progress_bar("scoring", 3):
        tqdm.write("A warning.", file=sys.stderr)
    assert capsys.readouterr().err.split() == ["A", "warning."]
