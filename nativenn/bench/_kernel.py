"""Timing any kernels side by side."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nativenn._arguments import describe
from nativenn.bench._results import Result, Results
from nativenn.bench._run import machine, untimed
from nativenn.bench._timer import Batch, Timer
from nativenn.check._kernels.check import KERNEL_TIMEOUT, check_kernel
from nativenn.check._kernels.example import Example, ExampleInput
from nativenn.check._kernels.guards import strides_for
from nativenn.check._kernels.library import NUMPY, LibraryTensor
from nativenn.check._kernels.reference import results_of

# A batch goes through this many sets of inputs, as far as they fit in this many bytes.
_MOST_SETS, _MOST_BYTES = 8, 2**26
_EDITS = 4


def bench_kernel(
    kernels: Mapping[str, Callable[..., Any]],
    *examples: Sequence[Any],
    reference: Callable[..., Any] | None = None,
    precision: str | None = None,
    seed: int = 0,
    rounds: int = 5,
    seconds: float = 0.1,
    pause: float = 0.15,
    timeout: float = KERNEL_TIMEOUT,
    isolation: str = "fork",
    progress: bool = True,
) -> Results:
    """Check each of the named ``kernels``, and time those that pass at each example's size.

    They are checked against ``reference``, which is by default the last of them. Each call gets
    inputs that no earlier call has had, and the clock stops when the device has finished.
    ``rounds``, ``seconds`` and ``pause`` are as in `measure`, and the rest as in `check_kernel`.
    """
    if not isinstance(kernels, Mapping) or not all(map(callable, kernels.values())):
        raise TypeError(f"bench_kernel: kernels must map names to functions: {describe(kernels)}")
    if len(kernels) < (2 if reference is None else 1):
        raise ValueError("bench_kernel: it needs a kernel, and a reference to check that against")
    timer, checked = Timer(rounds, seconds, pause), dict(kernels)
    if reference is None:
        _, reference = checked.popitem()
    rows = {name: Result("kernel", "", name) for name in kernels}
    for name, kernel in checked.items():
        options: dict[str, Any] = {"timeout": timeout, "isolation": isolation, "progress": progress}
        report = check_kernel(
            kernel, reference, *examples, precision=precision, seed=seed, **options
        )
        if not report.ok:
            (outcome,) = report.outcomes.values()
            failure = untimed(outcome, "", name).failure or "no case could be judged"
            rows[name] = replace(rows[name], failure=failure)
    with np.errstate(all="ignore"):
        parsed = [Example(example) for example in examples]
        results = Results(_machine(parsed[0], timer))
        for example in parsed:
            with example.library.recording(False):
                results.results += _time(kernels, rows, _Rotation(example, seed), timer)
    return results


def _machine(example: Example, timer: Timer) -> dict[str, Any]:
    facts = machine({}, timer)
    if example.library is not NUMPY:
        torch, device = sys.modules["torch"], getattr(example.inputs[0].like, "device", "cpu")
        if str(device).startswith("cuda"):
            device = torch.cuda.get_device_name(device)
        facts["versions"]["torch"] = str(torch.__version__)
        facts["backends"]["PyTorch"] = {"device": str(device), "threads": torch.get_num_threads()}
    return facts


class _Rotation:
    """Sets of arguments like an example, whose values never come again."""

    def __init__(self, example: Example, seed: int) -> None:
        self.example, self._rng = example, np.random.default_rng(seed)
        self.input_bytes = _bytes([given.like for given in example.inputs])
        count = min(max(_MOST_BYTES // max(self.input_bytes, 1), 2), _MOST_SETS)
        self._sets = [list(map(_laid_out, example.inputs)) for _ in range(count)]
        self.arguments = [example.arguments(tensors) for tensors in self._sets]
        self._originals = [given.library.new(given.values, given.like) for given in example.inputs]
        self._any_drawn = any(given.is_drawn for given in example.inputs)

    def batch(self, kernel: Callable[..., Any]) -> Batch:
        """Return one call of a kernel on each set."""

        def run() -> None:
            for arguments in self.arguments:
                kernel(*arguments)
            self._synchronize()

        return Batch(self.refresh, run, len(self.arguments))

    def refresh(self) -> None:
        """Give every set new values. A factor keeps signs, zeros and symmetry."""
        for tensors in self._sets:
            for given, original, tensor in zip(
                self.example.inputs, self._originals, tensors, strict=True
            ):
                if given.is_drawn:
                    tensor[...] = original * float(self._rng.uniform(0.75, 1))
                    # In half precision there are too few factors for all to be new.
                    for _ in range(_EDITS if given.values.size else 0):
                        index = tuple(int(self._rng.integers(length)) for length in given.shape)
                        tensor[index] *= float(self._rng.uniform(0.75, 1))
                elif self._any_drawn or given.is_mask:
                    tensor[...] = original
                else:
                    given.library.write(tensor, given.integers(given.shape, math.inf, self._rng))
        self._synchronize()

    def _synchronize(self) -> None:
        for given in () if self.example.on_host else self.example.inputs:
            given.library.synchronize(given.like)


def _laid_out(given: ExampleInput) -> LibraryTensor:
    """Return a tensor whose axes lie in memory as those of an example's do."""
    memory = given.library.memory(_bytes([given.like]), given.like, fenced=False)
    strides = strides_for(given.shape, given.order, "plain")
    return given.library.view(memory, given.like, given.shape, strides, 0)


def _bytes(tensors: Sequence[LibraryTensor]) -> int:
    return int(sum(math.prod(tensor.shape) * tensor.itemsize for tensor in tensors))


def _time(
    kernels: Mapping[str, Callable[..., Any]],
    rows: dict[str, Result],
    rotation: _Rotation,
    timer: Timer,
) -> list[Result]:
    sides, amount = {}, 0
    for name, kernel in kernels.items():
        if not rows[name].failure:
            rotation.refresh()
            results = results_of(kernel(*rotation.arguments[0]))
            amount = amount or rotation.input_bytes + _bytes(list(results.values()))
            sides[name] = [rotation.batch(kernel)]
    timings = {name: timing for name, (timing,) in timer.alternate(sides).items()}
    title, timed = rotation.example.describe("", rotation.example.shapes)[1:-1], []
    for name, row in rows.items():
        row = replace(row, case=title)
        if name in timings:
            ratio = timings[name].median / next(iter(timings.values())).median
            row = replace(row, timing=timings[name], amount=amount, ratio=ratio)
        timed.append(row)
    return timed
