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

    def cells(self):
        shown = round(self.value, 2)
        target, met = "", True
        if self.least is not None:
            target, met = f"at least {self.least:g}", shown >= self.least
        if self.most is not None:
            target, met = f"at most {self.most:g}", shown <= self.most
        return self.name, f"{shown:.2f}", target, "" if met else "**missed**"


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


ROW_COLUMNS = ("Workload", "nativenn", "Rate", "Of peak", "Fastest peer", "Its time", "Ratio")


def row_line(row):
    ratio, peer = row.ratio(), row.best()
    share = f"{row.share_of_peak:.0%}" if row.rate else ""
    verdict = f"{ratio:.2f}" if ratio >= 0.995 else f"**{ratio:.2f}, slower**"
    return line(row.name, str(row.ours), row.rate, share, peer, str(row.peers[peer]), verdict)


def chart(groups, title, path):
    """Draw every ratio as a bar from 1, in two columns."""
    from matplotlib.figure import Figure as Canvas

    entries = [entry for group, rows in groups.items() for entry in (group, *rows)]
    half, widest = (len(entries) + 1) // 2, 24
    canvas = Canvas(figsize=(13, 0.19 * half + 1), layout="constrained")
    canvas.suptitle(f"The fastest peer's time over nativenn's; right of 1 is a win\n{title}")
    for axes, part in zip(canvas.subplots(1, 2), (entries[:half], entries[half:]), strict=True):
        for y, row in enumerate(part):
            if not isinstance(row, str):
                ratio = row.ratio()
                axes.barh(y, ratio - 1, left=1, color="#0072b2" if ratio >= 0.995 else "#d55e00")
                axes.text(min(max(ratio, 1), widest), y, f" {ratio:.2f}", va="center", fontsize=7)
        axes.set_yticks(range(len(part)), [getattr(e, "name", e) for e in part], fontsize=7)
        for tick, entry in zip(axes.get_yticklabels(), part, strict=True):
            tick.set_fontweight("bold" if isinstance(entry, str) else "normal")
        axes.set(xscale="log", xlim=(0.5, widest), ylim=(half, -1))
        axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.axvline(1, color="0.2", linewidth=0.8)
        axes.spines[["top", "right", "left"]].set_visible(False)
    canvas.savefig(path, dpi=100)
