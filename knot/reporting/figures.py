"""Plots as inline SVG, with labels as text elements."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import StringIO
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from knot.reporting.escaping import escape_terminal_text
from knot.reporting.tables import format_heading
from knot.results import GroupStatistics, View

_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "knot",
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e9ee",
    "lines.markersize": 5,
    "lines.linewidth": 1.3,
}
_COLORS = [colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2))]

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


class Plot(NamedTuple):
    title: str
    svg: str


class Plotter:
    """Creates plots in which each method keeps one color and marker."""

    def __init__(self) -> None:
        self._unused_styles = zip(cycle(_COLORS), cycle("osD^vPX"))
        self._styles: dict[str, dict[str, Any]] = {}
        self._svg = ""

    def _get_style(self, name: str) -> dict[str, Any]:
        if name not in self._styles:
            color, marker = next(self._unused_styles)
            self._styles[name] = {
                "color": color,
                "marker": marker,
                "label": escape_terminal_text(name),
            }
        return self._styles[name]

    @contextmanager
    def _create_panels(self, count: int, height: float = 3.8) -> Iterator[Sequence[Any]]:
        with rc_context(_RC_PARAMS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The browser has glyphs that matplotlib lacks.
            figure = Figure((10.5, height), layout="constrained")
            panels = figure.subplots(1, count, squeeze=False)[0]
            yield list(panels)
            if (legend := panels[0].get_legend_handles_labels())[0]:
                figure.legend(*legend, loc="outside right center", frameon=False)
            metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            figure.savefig(text := StringIO(), format="svg", metadata=metadata)
        self._svg = text.getvalue()[text.getvalue().index("<svg") :]

    def _plot_point(self, panel: Any, view: View, name: str, x: float | None, key: str) -> None:
        if x is not None and (value := view["methods"][name][key]) is not None:
            panel.plot([x], [value], linestyle="", **self._get_style(name))
            if interval := view.get("intervals", {}).get(name, {}).get(key):
                panel.vlines(x, *interval, color=self._get_style(name)["color"], linewidth=0.8)

    def plot_tradeoff(self, title: str, view: View) -> Plot:
        with self._create_panels(2) as panels:
            for panel, key in zip(panels, ("mse", "mae"), strict=True):
                for name, metrics in view["methods"].items():
                    self._plot_point(panel, view, name, metrics[key], "spearman")
                panel.set(xlabel=format_heading(key), ylabel="Spearman")
        return Plot(title, self._svg)

    def plot_against_cost(
        self, title: str, view: View, calls: Mapping[str, float], keys: Sequence[str]
    ) -> Plot:
        """Plot the metrics `keys` against log `calls`. Methods with no calls share a band."""
        zero_cost = [name for name in view["methods"] if not calls[name]]
        positions = {name: np.log10(calls[name] or 1) for name in view["methods"]}
        positions |= zip(zero_cost, np.linspace(-1.7, -0.3, len(zero_cost) + 2)[1:], strict=False)
        powers = range(int(max(0, *positions.values())) + 2)
        with self._create_panels(len(keys)) as panels:
            for panel, key in zip(panels, keys, strict=True):
                panel.axvspan(-1.7, -0.3, color="#f3f5f8", zorder=0)
                for name, position in positions.items():
                    self._plot_point(panel, view, name, position, key)
                panel.set_xticks([-1, *powers], ["none", *(f"{10**p:,}" for p in powers)])
                panel.set(xlabel="Calls per question", ylabel=format_heading(key))
        return Plot(title, self._svg)

    def plot_curves(
        self,
        title: str,
        axis_labels: tuple[str, str],
        panels: Mapping[str, Series],
        reference_lines: Series,
    ) -> Plot:
        """Plot one line chart for each of `panels`, with dashed `reference_lines`."""
        with self._create_panels(len(panels)) as axes:
            for panel, (name, series) in zip(axes, panels.items(), strict=True):
                for method, points in series.items():
                    panel.plot(*points, markersize=3.5, **self._get_style(method))
                for label, points in reference_lines.items():
                    panel.plot(*points, "--", color="#556070", label=label)
                panel.set(title=name, xlabel=axis_labels[0], ylabel=axis_labels[1])
        return Plot(title, self._svg)

    def plot_bars(
        self, title: str, axis_label: str, rows: GroupStatistics, keys: Sequence[str]
    ) -> Plot:
        width, positions = 0.8 / len(keys), np.arange(len(rows))
        with self._create_panels(1, 2.8) as [panel]:
            for i, (key, color) in enumerate(zip(keys, _COLORS, strict=False)):
                heights = np.array([row[key] for row in rows.values()], dtype=float)
                panel.bar(
                    positions + i * width, heights, width, color=color, label=format_heading(key)
                )
            panel.set_xticks(positions + 0.4 - width / 2, list(map(escape_terminal_text, rows)))
            panel.set(xlabel=axis_label)
            panel.xaxis.grid(visible=False)
        return Plot(title, self._svg)

    def plot_error_bars(
        self, title: str, axis_label: str, points: Mapping[str, Mapping[str, Sequence[float]]]
    ) -> Plot:
        """Plot one panel per metric: the mean and standard deviation at each of `points`."""
        keys = list(next(iter(points.values())))
        with self._create_panels(len(keys), 2.6) as panels:
            for panel, key in zip(panels, keys, strict=True):
                values = [np.array(point[key], dtype=float) for point in points.values()]
                deviations = [array.std(ddof=min(1, len(array) - 1)) for array in values]
                means = [array.mean() for array in values]
                panel.errorbar(
                    list(map(escape_terminal_text, points)),
                    means,
                    deviations,
                    marker="o",
                    capsize=2,
                )
                panel.set(xlabel=axis_label, title=format_heading(key))
        return Plot(title, self._svg)
