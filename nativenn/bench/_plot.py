"""A chart of a benchmark's results."""

import os
import textwrap
from typing import Any

from nativenn import _charts
from nativenn.bench._results import Result, Results

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_INCHES_PER_BAR = 0.2
_IN_TITLE = ("device", "instruction set", "threads")


def plot(results: Results, path: str | os.PathLike[str]) -> None:
    """Draw one bar for each case and backend, with a panel for GFLOP/s and one for GB/s."""
    _charts.check_drawable(path)
    from matplotlib.figure import Figure

    timed = [result for result in results.results if result.timing]
    if not timed:
        raise ValueError("plot: no case was timed, so there is nothing to draw")
    backends = list(dict.fromkeys(result.backend for result in timed))
    panels = {unit: [r for r in timed if r.unit == unit] for unit in ("GFLOP/s", "GB/s")}
    panels = {unit: rows for unit, rows in panels.items() if rows}
    step = max(_INCHES_PER_BAR * (len(backends) + 1), 0.5)
    heights = [step * len({(r.operation, r.case) for r in rows}) + 0.7 for rows in panels.values()]
    figure = Figure(figsize=(10, sum(heights) + 0.8), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    bars: dict[str, Any] = {}
    for axes, (unit, rows) in zip(grid[:, 0], panels.items(), strict=True):
        bars |= _panel(axes, rows, backends)
        axes.set_xlabel(f"{unit}: longer is faster, and whiskers span the rounds")
    figure.suptitle(_title(results.machine), fontsize=10)
    grid[0, 0].legend(
        bars.values(), bars, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False
    )
    _charts.save(figure, path)


def _title(machine: dict[str, Any]) -> str:
    """Name the processor, and what each backend says of its instruction set and threads."""
    lines = [f"{machine.get('processor')}, {machine.get('cpus')} CPUs"]
    for name, facts in machine.get("backends", {}).items():
        shown = [f"{key} {facts[key]}" for key in _IN_TITLE if key in facts]
        if shown:
            lines.append(f"{name}: {', '.join(shown)}")
    return "\n".join(lines)


def _panel(axes: Any, rows: list[Result], backends: list[str]) -> dict[str, Any]:
    """Draw the bars of one unit, and return one of each backend's for the legend."""
    cases = list(dict.fromkeys((row.operation, row.case) for row in rows))
    thickness, bars = 1 / (len(backends) + 1), {}
    for row in rows:
        assert row.timing is not None
        rates = [row.amount / seconds / 1e9 for seconds in row.timing.rounds]
        side, rate = backends.index(row.backend), row.rate or 0.0
        y = cases.index((row.operation, row.case)) + (side - (len(backends) - 1) / 2) * thickness
        bars[row.backend] = axes.barh(y, rate, thickness, color=_COLOURS[side % len(_COLOURS)])
        axes.plot([min(rates), max(rates)], [y, y], color="0.2", linewidth=1)
        label = f"{rate:.3g}" if rate < 999 else f"{rate:.0f}"
        axes.text(max(rates), y, f"  {label}", va="center", fontsize=8)
    names = [textwrap.fill(f"{op}  {case}", 58) for op, case in cases]
    axes.set_yticks(range(len(cases)), names, fontsize=8)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return bars
