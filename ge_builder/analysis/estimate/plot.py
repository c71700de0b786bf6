"""An estimate as a picture: each rank's memory beside the board's, and each step's time by scope."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ge_builder._files import atomic_writer
from ge_builder._text import printable
from ge_builder.analysis.estimate import report
from ge_builder.analysis.estimate.boards import GIB
from ge_builder.analysis.estimate.timeline import KINDS
from ge_builder.error import InvalidValueError, UnsupportedError

if TYPE_CHECKING:
    from ge_builder.analysis.estimate.result import Estimate

_FORMATS = ("png", "svg", "pdf")


def plot_format(path: str | os.PathLike[str]) -> str:
    """The format that the file's name asks for. It raises if no plot could be written."""
    if (suffix := Path(path).suffix.lower()[1:]) not in _FORMATS:
        raise InvalidValueError(f"{path}: a plot's name must end in .png, .svg or .pdf")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UnsupportedError("a plot needs matplotlib; install ge-builder[plot]") from None
    return suffix


def write_plot(estimate: Estimate, path: str | os.PathLike[str]) -> None:
    suffix = plot_format(path)
    import matplotlib
    from matplotlib.figure import Figure

    ranks = report.alike_ranks(estimate)
    steps = [(name, step, report.longest_scopes(step)) for name, step in estimate.steps.items()]
    heights = [1.2 + 0.3 * rows for rows in (len(ranks), *(len(scopes) for _, _, scopes in steps))]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(10, sum(heights)), layout="constrained")
        memory, *times = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        held = {name: [getattr(x, field) / GIB for _, x in ranks] for name, field in report.MEMORY_COLUMNS.items()}
        if not estimate.fits or max(rank.total_bytes for _, rank in ranks) > estimate.board.usable_bytes / 20:
            memory.axvline(estimate.board.usable_bytes / GIB, color="black", linestyle="--", label="usable")
        title = f"{len(estimate.ranks):,} x {estimate.board.name}: {report.verdict(estimate)}"
        _bars(memory, title, "GiB", [label for label, _ in ranks], held, 0)
        for axes, (name, step, scopes) in zip(times, steps, strict=True):
            spent = {kind: [kinds[kind] * 1e3 for _, kinds in scopes] for kind in KINDS}
            title = f"{name}: at least {report.in_seconds(step.seconds)} a step"
            _bars(axes, title, "ms", [report.shortened(scope) for scope, _ in scopes], spent, len(held))
        with atomic_writer(path) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in a script that the font lacks
            figure.savefig(file, format=suffix, dpi=120)


def _bars(
    axes: Any, title: str, unit: str, labels: Sequence[str], series: Mapping[str, Sequence[float]], first_colour: int
) -> None:
    rows, left = range(len(labels)), [0.0] * len(labels)
    for colour, (name, values) in enumerate(series.items(), first_colour):
        if any(values):
            axes.barh(
                rows, values, left=left, label=name, color=("C0", "C1", "C5", "C2", "C7", "C3", "C9", "C4")[colour]
            )
        left = [a + b for a, b in zip(left, values, strict=True)]
    axes.use_sticky_edges = False
    axes.set_xlim(left=0)
    axes.set_yticks(rows, list(map(printable, labels)))
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    axes.set_title(printable(title), loc="left", fontsize="medium")
    if any(left):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
