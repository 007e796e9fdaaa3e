"""The results of a benchmark: as data, as a table, and beside an earlier run."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nativenn._files import expanded
from nativenn.bench._timer import Timing

_FORMAT = 1
# Two runs differ by this much in ways that the rounds of neither show, such as where pages lie.
_NOISE_FLOOR = 0.1

HEADING = f"  {'backend':22}{'time':>16}{'rate':>17}{'ratio':>9}"


@dataclass(frozen=True)
class Result:
    """One case on one backend."""

    operation: str
    case: str
    """Its type, sizes and options."""
    backend: str
    timing: Timing | None = None
    amount: int = 0
    """The floating-point operations of one call, or the bytes of its tensors."""
    unit: str = "GB/s"
    ratio: float | None = None
    """Its time over that of the first backend that was timed on this case."""
    skipped: str | None = None
    failure: str | None = None
    """What the checker found. A case that fails is not timed."""
    calls: int | None = None
    """How often a pass of a model makes this call, if it is a model's."""

    @property
    def rate(self) -> float | None:
        """Its speed, in `unit`."""
        return None if self.timing is None else self.amount / self.timing.median / 1e9

    def change(self, old: "Result") -> float | None:
        """Return this time over the old one, if they differ by more than the noise of both."""
        if self.timing is None or old.timing is None:
            return None
        factor = self.timing.median / old.timing.median
        noise = _NOISE_FLOOR + 2 * (self.timing.spread + old.timing.spread)
        return factor if max(factor, 1 / factor) > 1 + noise else None


@dataclass
class Results:
    """What `bench_backends` or `bench_kernel` measured. Print it for a table."""

    machine: dict[str, Any]
    """The processor, the system, the versions, and how each backend runs."""
    results: list[Result] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether something was timed, and no case failed its check."""
        return any(r.timing for r in self.results) and not any(r.failure for r in self.results)

    def find(self, like: Result) -> Result | None:
        """Return the result for the same operation, case and backend."""
        key = (like.operation, like.case, like.backend)
        return next((r for r in self.results if (r.operation, r.case, r.backend) == key), None)

    def to_dict(self, old: "Results | None" = None) -> dict[str, Any]:
        """Return the results in types that JSON has, with each change since ``old``."""
        rows = []
        for result in self.results:
            row = {name: value for name, value in vars(result).items() if name != "timing"}
            timing = result.timing
            if timing is not None:
                row |= {"seconds": timing.median, "spread": timing.spread, "rate": result.rate}
                row["rounds"] = list(timing.rounds)
            earlier = None if old is None else old.find(result)
            if earlier is not None:
                row["change"] = result.change(earlier)
            rows.append(row)
        return {"format": _FORMAT, "ok": self.ok, "machine": self.machine, "results": rows}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Results":
        """Read a file that ``nativenn bench --json`` wrote."""
        with open(expanded(path), "rb") as file:
            try:
                data = json.load(file)
                if data["format"] != _FORMAT:
                    raise ValueError(f"its format is {data['format']}, not {_FORMAT}")
                return cls(dict(data["machine"]), list(map(_parse, data["results"])))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                message = f"{os.fspath(path)} is not the output of nativenn bench --json: {cause}"
                raise ValueError(message) from None

    def __str__(self) -> str:
        return f"{HEADING}\n{table(self.results)}"


def table(results: Iterable[Result], old: Results | None = None) -> str:
    """Return one line for each case, with one under it for each backend."""
    lines, title = [], None
    for result in results:
        heading = f"{result.operation}  {result.case}"
        if heading != title:
            title = heading
            repeated = result.calls is not None and result.calls > 1
            lines.append(f"{title}  ({result.calls} calls)" if repeated else title)
        if result.failure:
            text = f"FAILED its check, so not timed: {result.failure}"
        elif result.timing is None:
            text = f"skipped: {result.skipped}"
        else:
            rate = f"{result.rate:.1f}" if (result.rate or 0) >= 1 else f"{result.rate:.2g}"
            text = f"{result.timing!s:>16}{rate:>9} {result.unit:7}{result.ratio or 1:8.2f}x"
            text += "" if old is None else _verdict(result, old.find(result))
        lines.append(f"  {result.backend:21} {text}")
    return "\n".join(lines)


def totals(results: Sequence[Result]) -> str:
    """Return a model's time in each operation, side by side, and who is fastest in it."""
    backends = list(dict.fromkeys(result.backend for result in results))
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for result in results:
        spent = result.timing.median * (result.calls or 1) if result.timing else math.nan
        seconds[result.operation][result.backend] += spent
    order = sorted(seconds, key=lambda op: -max(filter(math.isfinite, [0, *seconds[op].values()])))
    rows = {op: [seconds[op][name] for name in backends] for op in order}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    width = 2 + max([12, *map(len, backends)])
    lines = [f"{'ms in a pass':34}{''.join(f'{name:>{width}}' for name in backends)}  fastest"]
    for op, times in rows.items():
        pairs = zip(times, backends, strict=True)
        timed = sorted((t, name) for t, name in pairs if not math.isnan(t))
        winner = f"  {timed[0][1]}, by {timed[1][0] / timed[0][0]:.2f}x" if len(timed) > 1 else ""
        cells = (f"{'-':>{width}}" if math.isnan(t) else f"{1e3 * t:{width}.3f}" for t in times)
        lines.append(f"{op:34}{''.join(cells)}{winner}")
    return "\n".join(lines)


def _verdict(result: Result, earlier: Result | None) -> str:
    if earlier is None or earlier.timing is None:
        return "  new"
    factor = result.change(earlier)
    if factor is None:
        return ""
    word = f"{factor:.2f}x SLOWER" if factor > 1 else f"{1 / factor:.2f}x faster"
    return f"  {word} than {earlier.timing}"


def _parse(row: dict[str, Any]) -> Result:
    rounds = tuple(map(float, row["rounds"])) if "rounds" in row else ()
    if not all(0 < seconds < float("inf") for seconds in rounds):
        raise ValueError(f"it holds the times {rounds}, but each must be positive")
    timing = None
    if rounds:
        # The rounds give the spread. The time itself is the one that the file states.
        scale = float(row["seconds"]) / Timing(rounds).median
        if not 0 < scale < float("inf"):
            raise ValueError(f"it holds the time {row['seconds']}, but that must be positive")
        timing = Timing(tuple(seconds * scale for seconds in rounds))
    names = ("operation", "case", "backend", "amount", "unit", "ratio", "skipped", "failure")
    return Result(timing=timing, calls=row.get("calls"), **{name: row[name] for name in names})
