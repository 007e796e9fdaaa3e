"""Reading a task and a solution in KernelBench's form."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from nativenn._files import expanded
from nativenn._graph.trees import flatten, mapped

# The integers that these take are sizes, or the limits of indices.
_FACTORIES = (
    "rand",
    "randn",
    "randint",
    "randperm",
    "zeros",
    "ones",
    "empty",
    "full",
    "eye",
    "arange",
)
# A smaller integer is more likely a window, a stride or a number of heads than a size.
_LEAST_SIZE = 8
# A check holds many copies in float64, so a task that cannot be shrunk is refused beyond this many
# elements, unless about as many were asked for.
_MOST_ELEMENTS = 2**25
_TOO_LARGE = "{:,} elements cannot be shrunk; make the task smaller, or raise --elements"


class Task(NamedTuple):
    """What `check_kernel` needs."""

    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    example: tuple[Any, ...]
    shrunk: dict[int, int]
    """What has become of the task's sizes."""


def load_task(
    solution_path: str, task_path: str, elements: int, device: str | None, dtype: str | None
) -> Task:
    """Run both files, and build their models with the same weights.

    A solution without ``ModelNew`` gives its ``Model``, so that a task can be tried on itself.
    """
    task, solution = _import(task_path, "_task"), _import(solution_path, "_solution")
    for name in ("Model", "get_inputs"):
        if not callable(getattr(task, name, None)):
            raise ValueError(f"{task_path} does not define {name}, as a task must")
    solution_class = getattr(solution, "ModelNew", None)
    if solution_class is None and os.path.samefile(expanded(solution_path), expanded(task_path)):
        solution_class = task.Model
    if solution_class is None:
        raise ValueError(f"{solution_path} does not define ModelNew, as a solution must")
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    with _blamed(f"--device {device}"):
        torch.empty(0, device=device)
    limit = max(4 * elements, _MOST_ELEMENTS)
    with _blamed(task_path):
        sizes = _shrunk_sizes(task, elements, limit)

    def placed(value: Any) -> Any:
        if not isinstance(value, (torch.Tensor, torch.nn.Module)):
            return value
        casts = dtype and (isinstance(value, torch.nn.Module) or value.is_floating_point())
        return value.to(device, getattr(torch, dtype)) if dtype and casts else value.to(device)

    with _blamed(task_path), _Limited(limit):
        reference = placed(_build(task.Model, task, sizes))
        example = mapped(placed, _inputs(task, sizes))
    with _blamed(solution_path):
        kernel = placed(_build(solution_class, task, sizes))
    # Equal seeds give equal weights only to models that draw them in the same order.
    own, theirs = kernel.state_dict(), reference.state_dict()
    if {name: t.shape for name, t in own.items()} == {name: t.shape for name, t in theirs.items()}:
        kernel.load_state_dict(theirs)
    kernel.__name__ = "ModelNew"
    return Task(kernel, reference, example, sizes)


@contextmanager
def _blamed(source: str) -> Iterator[None]:
    """Report an error in a user's code as bad input."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{source}: {type(error).__name__}: {error}") from error


def _import(path: str, name: str) -> ModuleType:
    """Run a file as a module, which keeps its source where Triton looks for it."""
    location = os.path.abspath(expanded(path))
    with open(location, "rb") as file:
        source = file.read()
    spec = importlib.machinery.ModuleSpec(name, None, origin=location)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = location
    if os.path.dirname(location) not in sys.path:
        sys.path.append(os.path.dirname(location))
    with _blamed(path):
        exec(compile(source, location, "exec"), vars(module))
    return module


def _resized(tree: Any, sizes: dict[int, int]) -> Any:
    return mapped(lambda value: sizes.get(value, value) if type(value) is int else value, tree)


class _Resizing(TorchFunctionMode):  # type: ignore[misc]
    """Changes the sizes of the tensors that are made, and lists those that were asked for."""

    def __init__(self, sizes: dict[int, int]) -> None:
        super().__init__()
        self._sizes = sizes
        self.seen: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(function, "__name__", "") in _FACTORIES:
            kwargs.pop("device", None)  # Some tasks ask for a GPU, but the caller places them.
            self.seen += flatten((args, kwargs))[0]
            args, kwargs = _resized((args, kwargs), self._sizes)
        return function(*args, **kwargs)


class _Limited(TorchFunctionMode):  # type: ignore[misc]
    """Refuses to make a huge tensor, for a task whose sizes could not be found beforehand."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in _FACTORIES:
            count = function(*args, **kwargs | {"device": "meta"}).numel()
            if count > self._limit:
                raise ValueError(_TOO_LARGE.format(count))
        return function(*args, **kwargs)


def _inputs(task: ModuleType, sizes: dict[int, int]) -> tuple[Any, ...]:
    torch.manual_seed(0)
    with _Resizing(sizes):
        return tuple(task.get_inputs())


def _settings(task: ModuleType) -> list[Any]:
    return list(getattr(task, "get_init_inputs", list)())


def _build(model_class: Any, task: ModuleType, sizes: dict[int, int]) -> Any:
    torch.manual_seed(0)
    model = model_class(*_resized(_settings(task), sizes))
    # Random masks cannot be compared. Batch norms stay in training, as in KernelBench.
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.eval()
    return model


def _elements(task: ModuleType, sizes: dict[int, int], runs: bool) -> int:
    """Count the elements of inputs, weights and results, without making any."""
    with torch.device("meta"), torch.no_grad():
        model, inputs = _build(task.Model, task, sizes), _inputs(task, sizes)
        tensors = flatten([inputs, list(model.parameters()), model(*inputs) if runs else ()])[0]
    return sum(tensor.numel() for tensor in tensors if isinstance(tensor, torch.Tensor))


def _shrunk_sizes(task: ModuleType, most: int, limit: int) -> dict[int, int]:
    """Halve the task's largest size for as long as that helps and its model accepts it."""
    try:
        with torch.device("meta"), _Resizing({}) as recorder:
            task.get_inputs()
            integers = {n for n in recorder.seen + flatten(_settings(task))[0] if type(n) is int}
        count = _elements(task, {}, runs=False)
    except Exception:
        return {}  # It reads values, which tensors without memory lack.
    sizes = {n: n for n in sorted(integers) if n >= 2 * _LEAST_SIZE}
    with suppress(Exception):
        count = _elements(task, {}, runs=True)
        while count > most:
            for halved in _halvings(sizes):
                smaller = count
                with suppress(Exception):
                    smaller = _elements(task, halved, runs=True)
                if smaller < 0.95 * count:
                    sizes, count = halved, smaller
                    break
            else:
                break
    if count > limit:
        raise ValueError(_TOO_LARGE.format(count))
    return {old: new for old, new in sizes.items() if new != old}


def _halvings(sizes: dict[int, int]) -> list[dict[int, int]]:
    """Halve each size, from the largest, and then all, since one may be a multiple of another."""
    large = {old: new // 2 for old, new in sizes.items() if new >= 2 * _LEAST_SIZE}
    options = [sizes | {old: large[old]} for old in sorted(large, key=lambda old: -large[old])]
    # Sizes that become equal can only vary together, so those that stay apart come first.
    return sorted([*options, sizes | large], key=lambda option: -len(set(option.values())))
