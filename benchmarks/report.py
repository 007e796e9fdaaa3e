"""The results as Markdown tables and as a chart."""

import statistics
from dataclasses import dataclass


@dataclass
class Figure:
    """A ratio, and the target that it has, if any."""

    name: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self):
        shown = round(self.value, 2)
        is_enough = self.least is None or shown >= self.least
        return is_enough and (self.most is None or shown <= self.most)

    def cells(self):
        target = ""
        if self.least is not None:
            target = f"at least {self.least:g}"
        if self.most is not None:
            target = f"at most {self.most:g}"
        return self.name, f"{self.value:.2f}", target, "" if self.met else "**missed**"


def print_figures(title, figures):
    """Print a table of the figures, and return them as a list."""
    figures = list(figures)
    print(heading(title, "Measure", "Ratio", "Target", ""))
    for figure in figures:
        print(line(*figure.cells()), flush=True)
    return figures


def spread_of(name, rows, mean, lowest):
    """Return the geometric mean and the lowest of a group's ratios."""
    ratios = [row.ratio() for row in rows]
    return [
        Figure(f"{name}: geometric mean", statistics.geometric_mean(ratios), least=mean),
        Figure(f"{name}: lowest", min(ratios), least=lowest),
    ]


def line(*cells):
    return f"| {' | '.join(cells)} |"


def heading(title, *columns):
    return f"\n### {title}\n\n{line(*columns)}\n{line(*['---'] * len(columns))}"


ROW_COLUMNS = ("Workload", "nativenn", "Rate", "Of peak", "Each peer's time over ours")
MARKS = {
    "PyTorch": ("o", "#d55e00"),
    "ONNX Runtime": ("s", "#0072b2"),
    "OpenVINO": ("D", "#009e73"),
    "scikit-learn": ("v", "#e69f00"),
    "NumPy": ("^", "#cc79a7"),
}


def row_line(row):
    share = f"{row.share_of_peak:.0%}" if row.rate else ""
    ratios = "; ".join(
        f"{peer} {ratio:.2f}" if ratio >= 0.995 else f"**{peer} {ratio:.2f}**"
        for peer, ratio in row.ratios().items()
    )
    return line(row.name, str(row.ours), row.rate, share, ratios)


def chart(groups, title, path):
    """Draw a mark for each workload and peer, in two columns. The lowest ratio is written out."""
    from matplotlib.figure import Figure as Canvas

    entries = [
        entry
        for group, rows in groups.items()
        if any(MARKS.keys() & row.ratios().keys() for row in rows)
        for entry in (group, *rows)
    ]
    half, least, most = (len(entries) + 1) // 2, 0.5, 16
    canvas, legend = Canvas(figsize=(13, 0.19 * half + 1.3), layout="constrained"), {}
    canvas.suptitle(f"Each peer's time over nativenn's; right of 1, nativenn is faster\n{title}")
    for axes, part in zip(canvas.subplots(1, 2), (entries[:half], entries[half:]), strict=True):
        for y, row in enumerate(part):
            if isinstance(row, str):
                continue
            axes.axhline(y, color="0.92", linewidth=0.6, zorder=0)
            for peer, ratio in row.ratios().items():
                (marker, colour), x = MARKS[peer], min(max(ratio, least), most)
                legend[peer] = axes.scatter(x, y, 16, colour, marker=marker, clip_on=False)
            axes.text(most * 1.12, y, f"{row.ratio():.2f}", va="center", fontsize=7)
        axes.set_yticks(range(len(part)), [getattr(e, "name", e) for e in part], fontsize=7)
        for tick, entry in zip(axes.get_yticklabels(), part, strict=True):
            tick.set_fontweight("bold" if isinstance(entry, str) else "normal")
        axes.set(xscale="log", xlim=(least, most), ylim=(half, -1))
        axes.text(most * 1.12, -1, "lowest", fontsize=7)
        axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16+"])
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.axvline(1, color="0.2", linewidth=0.8, zorder=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    canvas.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    canvas.savefig(path, dpi=100)
