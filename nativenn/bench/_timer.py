"""Timing several functions fairly against each other."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nativenn._arguments import describe, integer, non_negative

# A batch of calls lasts at least this long, so that reading the clock costs next to nothing.
_BATCH_SECONDS = 1e-4


@dataclass(frozen=True)
class Timing:
    """The time of one call, as measured in several rounds."""

    rounds: tuple[float, ...]
    """Each round's median, in seconds."""

    @property
    def median(self) -> float:
        """The median over the rounds, in seconds."""
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the distance from the fastest round to the slowest, as a share of the median."""
        return (max(self.rounds) - min(self.rounds)) / 2 / self.median

    def __str__(self) -> str:
        scale, unit = next(u for u in _UNITS if self.median * u[0] >= 1 or u[1] == "ns")
        value = self.median * scale
        decimals = 0 if value >= 100 else 1 if value >= 10 else 2
        return f"{value:.{decimals}f} {unit} +-{self.spread:.0%}"


_UNITS = ((1.0, "s"), (1e3, "ms"), (1e6, "us"), (1e9, "ns"))


def measure(
    functions: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds: float = 0.1,
    pause: float = 0.15,
) -> dict[str, Timing]:
    """Time functions that take no argument, and return the `Timing` of each by name.

    In each of ``rounds`` rounds, every function gets a turn of about ``seconds``, so that a change
    in the machine's load falls on all alike. Idle OpenMP and BLAS threads spin for a while and slow
    whoever comes next, so a turn that follows another function's starts with ``pause`` seconds of
    sleep. Calls for a quarter of ``seconds`` then warm up the threads and caches, and do not count.
    """
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise TypeError(f"measure: functions must map names to callables: {describe(functions)}")
    sides = {name: [function] for name, function in functions.items()}
    timings = Timer(rounds, seconds, pause).alternate(sides)
    return {name: timing for name, (timing,) in timings.items()}


@dataclass(frozen=True)
class Batch:
    """Some calls that are timed together, and need new inputs each time."""

    prepare: Callable[[], object]
    """Runs before each batch, off the clock."""
    run: Callable[[], object]
    calls: int

    def samples(self, seconds: float) -> list[float]:
        """Run batches for ``seconds``, at least once; return each one's time per call."""
        samples: list[float] = []
        deadline = time.perf_counter() + seconds
        while not samples or time.perf_counter() < deadline:
            self.prepare()
            start = time.perf_counter()
            self.run()
            samples.append((time.perf_counter() - start) / self.calls)
        return samples


@dataclass(frozen=True)
class Timer:
    """Times functions for as long and as often as `measure` describes."""

    rounds: int
    seconds: float
    pause: float

    def __post_init__(self) -> None:
        integer("bench", "rounds", self.rounds, 1)
        non_negative("bench", "seconds", self.seconds)
        non_negative("bench", "pause", self.pause)

    def alternate(
        self, sides: Mapping[str, Sequence[Callable[[], object] | Batch]]
    ) -> dict[str, list[Timing]]:
        """Time each side's functions. They share a thread pool, so they share one pause."""
        rounds: dict[str, list[list[float]]] = {name: [] for name in sides}
        previous = None
        for _ in range(self.rounds):
            for name, functions in sides.items():
                if functions and name != previous:
                    time.sleep(self.pause)
                    previous = name
                rounds[name].append([self._turn(function) for function in functions])
        return {name: list(map(Timing, zip(*r, strict=True))) for name, r in rounds.items()}

    def _turn(self, function: Callable[[], object] | Batch) -> float:
        if isinstance(function, Batch):
            function.samples(self.seconds / 4)
            return statistics.median(function.samples(self.seconds))
        quickest = min(_samples(function, 1, self.seconds / 4))
        batch = max(1, int(_BATCH_SECONDS / max(quickest, 1e-8)))
        return statistics.median(_samples(function, batch, self.seconds))


def _samples(function: Callable[[], object], batch: int, seconds: float) -> list[float]:
    """Run batches of calls for ``seconds``, at least once; return each batch's time per call."""
    samples: list[float] = []
    start = time.perf_counter()
    deadline = start + seconds
    while not samples or start < deadline:
        for _ in range(batch):
            function()
        end = time.perf_counter()
        samples.append((end - start) / batch)
        start = end
    return samples
