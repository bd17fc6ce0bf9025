"""This module draws learning curves, with a panel for each task and a colour for each method."""

import math
import textwrap
from pathlib import Path
from typing import Any

from hpcrl.core.errors import InputError, require
from hpcrl.results.comparison import Cell, Comparison
from hpcrl.results.curves import SIMILAR_LENGTH, Curve, band, smoothed
from hpcrl.results.experiments import shown_name
from hpcrl.results.outcomes import Outcome
from hpcrl.results.output import printable, replacing
from hpcrl.results.tracks import Track

MAX_PANELS = 100
_UNFINISHED = ("pending", "running", "stopped")
_AXES = {"env_steps": "Env steps", "updates": "Updates", "seconds": "Seconds of training"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_DASHES = ["-", "--", "-.", ":"]  # for print in grey, and for curves that lie on each other
# Publishers ask for TrueType fonts (type 42).
STYLE: Any = {"pdf.fonttype": 42, "font.size": 8, "axes.titlesize": 9}
_PAGE_INCHES, _PANEL_INCHES = 6.75, 2.25  # the width of a page's text, and the least of a panel


def plot(
    comparison: Comparison,
    outcomes: dict[Track, Outcome],
    path: Path,
    x: str,
    y: str,
    columns: int | None = None,
    math_mode: bool = False,
    smooth: int = 1,
    caption: str = "",
) -> None:
    """Draws each cell's mean curve and its interval to `path`. `y` is the vertical axis's title.

    The `caption` stands between the panels and the legend.
    """
    require("matplotlib", "plot", "A figure")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    methods, tasks, cells, _ = comparison
    if len(tasks) > MAX_PANELS:
        raise InputError(f"That is {len(tasks)} tasks, and a figure may have {MAX_PANELS}. Plot fewer runs.")
    columns = min(len(tasks), columns or (2 if len(tasks) == 4 else max(3, math.isqrt(len(tasks)))))
    rows = math.ceil(len(tasks) / columns)
    width = figure_width(columns)
    labels = [
        _legend_label(method, [cell for cell in cells if cell.method == method], outcomes)
        for method in methods
    ]
    # A character of the legend takes about 0.065 inches, and an entry's line 0.5.
    labels = [_wrapped(label, (width - 0.7) / 0.065) for label in labels]
    across = max(1, min(len(labels), int(width / (0.5 + 0.065 * max(map(len, labels))))))
    legend_height = 0.17 * math.ceil(sum(label.count("\n") + 1 for label in labels) / across)
    caption = textwrap.fill(caption, int(width / 0.065))
    legend_height += 0.17 * len(caption.splitlines())
    with rc_context(STYLE | {"text.parse_math": math_mode}):
        height = rows * (0.4 + 0.65 * width / columns) + 0.2 + legend_height
        figure, lines = Figure(figsize=(width, height), dpi=200, layout="constrained"), {}
        for index, task in enumerate(tasks):
            axes = figure.add_subplot(rows, columns, index + 1)
            for cell in [cell for cell in cells if cell.task == task]:
                curves = [
                    smoothed(curve, smooth) for track in cell.tracks if (curve := outcomes[track].curve)
                ]
                lines[cell.method] = _draw(axes, curves, methods.index(cell.method))
            decorate(axes, _wrapped(task, width / columns / 0.08))
            axes.set(
                xlabel=_AXES[x] * (index + columns >= len(tasks)),
                ylabel=printable(y) if index % columns == 0 else "",
            )
        handles = [lines[method] for method in methods]
        figure.legend(handles, labels, title=caption, loc="outside lower center", ncols=across, frameon=False)
        with replacing(path) as draft:
            try:
                figure.savefig(draft)
            except ValueError as error:
                if not math_mode:
                    raise
                raise InputError(f"--math cannot set a label: {error}") from None


def figure_width(columns: int) -> float:
    return max(_PAGE_INCHES, columns * _PANEL_INCHES) if columns > 1 else 4.5


def _wrapped(text: str, characters: float) -> str:
    return text if "$" in text else textwrap.fill(text, int(characters))  # a formula cannot be broken


def _draw(axes: Any, curves: list[Curve], number: int) -> Any:
    """Draws the band of the method with this number, and returns its line."""
    colour = COLOURS[number % len(COLOURS)]
    style = dict(color=colour, linestyle=_DASHES[number % len(_DASHES)], linewidth=1.4)
    if not curves:  # the legend still says what became of its seeds
        return axes.plot([], [], **style)[0]
    x, mean, low, high = band(curves)
    axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(x, mean, marker="o" if len(x) == 1 else None, **style)[0]


def decorate(axes: Any, title: str) -> None:
    from matplotlib import ticker

    axes.set_title(title)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _legend_label(method: str, cells: list[Cell], outcomes: dict[Track, Outcome]) -> str:
    """Returns the method's name, and what became of its runs. A run in several panels counts once."""
    seeds = [len(cell.tracks) for cell in cells]
    fewest, most = min(seeds), max(seeds)
    tracks = [track for cell in cells for track in cell.tracks]
    runs = len({track.run for track in tracks})
    failed = len({track.run for track in tracks if outcomes[track].has_failed})
    empty = len({track.run for track in tracks if outcomes[track].curve is None})
    unfinished = len({track.run for track in tracks if outcomes[track].state in _UNFINISHED})
    remarks = [
        (most > 1, f"{fewest} to {most} seeds" if fewest < most else f"{most} seeds"),
        (failed, f"{failed} of {runs} runs failed" if runs > most else f"{failed} failed"),
        (empty, f"{empty} without a curve"),
        (unfinished, f"{unfinished} unfinished"),
    ]
    text = ", ".join(remark for applies, remark in remarks if applies)
    return f"{method} ({text})" if text else method


def shortened(comparison: Comparison, outcomes: dict[Track, Outcome]) -> list[str]:
    """Returns a note on each run that ends its cell's curve well before the other runs do."""
    notes = []
    for method, task, tracks in comparison.cells:
        curves = {track.run: outcomes[track].curve for track in tracks}
        ends = {run: curve.x[-1] for run, curve in curves.items() if curve and not curve.holds}
        if ends and SIMILAR_LENGTH * min(ends.values()) < max(ends.values()):
            notes.append(
                f"{method} on {task} ends early, with {shown_name(min(ends, key=ends.__getitem__))}."
            )
    return notes
