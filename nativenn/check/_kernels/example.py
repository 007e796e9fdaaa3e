"""What an example says about a kernel's arguments, and arguments like it at other sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nativenn._arguments import Shape, describe
from nativenn._graph.trees import flatten, unflatten
from nativenn.check._cases._draw import Draw
from nativenn.check._judging.rounding import Array
from nativenn.check._kernels.case import KernelCase
from nativenn.check._kernels.library import FLOAT_TYPES, NUMPY, LibraryTensor
from nativenn.check._kernels.tensors import is_tensor, library_of

_SCALES = {"wide": 8, "large": 200, "tiny": 1e-3, "minute": 1e-6, "zeros": 0}
_MEANS = {"raised": 30, "high": 300, "low": -300}
# An additive mask holds values below this, such as -1e9 or -inf.
_MASKED = -9000
# A smaller integer argument is more likely an axis or an option than a length.
_LEAST_LENGTH_ARGUMENT = 5


class Unsuitable(Exception):
    """An example has no counterpart at some size."""


class ExampleInput:
    """One tensor of an example."""

    def __init__(self, tensor: LibraryTensor) -> None:
        self.like, self.library = tensor, library_of(tensor)
        self.shape: Shape = tuple(tensor.shape)
        self.type = self.library.type_name(tensor)
        self.is_float = self.type in FLOAT_TYPES
        if not (self.is_float or self.type.startswith(("int", "uint", "bool"))):
            raise TypeError(
                f"check_kernel: a tensor is {self.type}, but must hold integers, booleans or one "
                f"of {', '.join(FLOAT_TYPES)}"
            )
        self.values = values = self.library.read(tensor)
        self.order = _memory_order(self.shape, self.library.strides(tensor))
        self._holes = ~np.isfinite(values)
        sample = values.reshape(-1)[:: values.size // 4096 | 1]
        self.is_mask = self.type == "bool" or (self.is_float and _holds_two_values(values, sample))
        if self.is_float and sample.size and np.median(np.abs(sample)) < -_MASKED / 100:
            self._holes |= values < _MASKED
        usable = values[~self._holes]
        self._quantiles = (
            np.sort(usable[:: usable.size // 4096 | 1]) if usable.size else np.zeros(1)
        )
        self._structure = _structure_of(values) if self.is_drawn else None

    @property
    def is_drawn(self) -> bool:
        """Whether it gets new values, where masks and integers keep to those seen."""
        return self.is_float and not self.is_mask

    def floats(self, shape: Shape, kind: str, rng: np.random.Generator) -> Array:
        """Return values of a kind that its type holds exactly, with the example's structure."""
        values = self._draw(shape, kind, rng)
        if self._structure == "probabilities":
            values = np.abs(values) + 1e-9
            values = values / values.sum(-1, keepdims=True)
        elif self._structure == "symmetric":
            values = np.triu(values) + np.triu(values, 1).swapaxes(-1, -2)
        elif self._structure is not None:
            values = np.triu(values) if self._structure == "upper" else np.tril(values)
        if self._holes.any():
            holes = _resized_mask(self._holes, shape)
            values = np.where(holes, _resized(self.values, shape), values)
        return self.library.read(self.library.new(np.asarray(values), self.like))

    def _draw(self, shape: Shape, kind: str, rng: np.random.Generator) -> Array:
        if kind in ("example", "in range"):
            places = rng.uniform(0, self._quantiles.size - 1, shape)
            return np.asarray(np.interp(places, np.arange(self._quantiles.size), self._quantiles))
        # The clip keeps exp() of a large draw within the float64 of a textbook reference.
        normal = np.clip(rng.standard_normal(shape), -3.4, 3.4)
        if kind == "narrow":
            return np.asarray(rng.uniform(0.2, 0.5) * (1 + 0.05 * normal))
        if kind == "rising":
            ramps = np.ix_(*(np.linspace(-3, 3, length) for length in shape[-2:]))
            return np.asarray(normal + sum(ramps))
        if kind == "high" and self.like.itemsize > 2:
            return np.asarray(normal + 1e4)
        if kind in _SCALES or kind in _MEANS:
            return np.asarray(normal * _SCALES.get(kind, 1) + _MEANS.get(kind, 0))
        return Draw(rng, "float64", kind, mixes=True)(shape)

    def mask(self, shape: Shape) -> Array:
        """Return the example's pattern, which may be causal or mark padding, at another size."""
        if self.values.size:
            _resized_mask(self.values == self.values.flat[0], shape)
        return _resized(self.values, shape)

    def integers(self, shape: Shape, limit: float, rng: np.random.Generator) -> Array:
        """Return values that were seen and are at most ``limit``, as sorted or distinct as seen."""
        seen, count = self.values.reshape(-1), math.prod(shape)
        usable = seen[seen <= limit]
        reach = float(seen.max(initial=0)) + 1
        distinct = seen.size**2 > 3 * reach and np.unique(seen).size == seen.size
        if usable.size < (count if distinct else min(count, 1)):
            raise Unsuitable("too few of the integers seen fit this size")
        if self.values.ndim == 1 and seen.size > 2 and (seen[1:] >= seen[:-1]).all():
            return _resized(usable, shape)
        if self.values.ndim > 1 and shape == self.shape and usable.size == seen.size:
            return rng.permutation(self.values)  # The rows of indices may each have a rule.
        return np.asarray(rng.choice(usable, shape, replace=not distinct))


class Example:
    """One tuple of arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        if not isinstance(arguments, (tuple, list)):
            raise TypeError(
                "check_kernel: an example must be a tuple of arguments, such as (x,), "
                f"not {describe(arguments)}"
            )
        self._leaves, self._structure = flatten(tuple(arguments))
        self.inputs = [ExampleInput(leaf) for leaf in self._leaves if is_tensor(leaf)]
        if not self.inputs:
            raise TypeError("check_kernel: an example needs a tensor of NumPy or of PyTorch")
        self.shapes = tuple(tensor.shape for tensor in self.inputs)
        self.library = next((t.library for t in self.inputs if t.library is not NUMPY), NUMPY)
        self.on_host = all(t.library.device(t.like) == "cpu" for t in self.inputs)
        pinned = {0, 1, *(n for n in self._leaves if type(n) is int and n < _LEAST_LENGTH_ARGUMENT)}
        lengths = {length for shape in self.shapes for length in shape}
        for tensor in self.inputs:
            if _holds_offsets(tensor, lengths):
                pinned |= {tensor.shape[0], int(tensor.values[-1])}
        self.lengths = sorted(lengths - pinned, reverse=True)
        """The lengths that may vary. Axes of equal length vary together."""

    def shapes_for(self, lengths: Mapping[int, int]) -> tuple[Shape, ...]:
        """Return the shapes in which each length is replaced as ``lengths`` says."""
        return tuple(tuple(lengths.get(n, n) for n in shape) for shape in self.shapes)

    def lengths_in(self, shapes: Sequence[Shape]) -> dict[int, int]:
        """Return what has become of each of the example's lengths."""
        pairs = zip(self.shapes, shapes, strict=True)
        return {old: new for pair in pairs for old, new in zip(*pair, strict=True)}

    def arguments(self, tensors: Sequence[LibraryTensor]) -> tuple[Any, ...]:
        """Return arguments with these tensors. An integer that was a length or a size follows."""
        shapes = [tuple(tensor.shape) for tensor in tensors]
        sizes = dict(zip(map(math.prod, self.shapes), map(math.prod, shapes), strict=True))
        follow, remaining = sizes | self.lengths_in(shapes), iter(tensors)
        leaves = []
        for leaf in self._leaves:
            if type(leaf) is int and leaf >= _LEAST_LENGTH_ARGUMENT:
                leaf = follow.get(leaf, leaf)
            leaves.append(next(remaining) if is_tensor(leaf) else leaf)
        return tuple(unflatten(self._structure, leaves))

    def values(self, case: KernelCase) -> list[Array]:
        """Return a case's tensors in NumPy, with floats in float64."""
        rng, lengths = np.random.default_rng(case.seed), self.lengths_in(case.shapes)
        drawn = []
        for i, (tensor, shape) in enumerate(zip(self.inputs, case.shapes, strict=True)):
            if case.values == "example" and case.shapes == self.shapes:
                values = tensor.values
            elif tensor.is_mask:
                values = tensor.mask(shape)
            elif tensor.is_float:
                values = tensor.floats(shape, case.values_of(i), rng)
            else:
                values = tensor.integers(shape, _limit(tensor, lengths), rng)
            if case.layout_of(i) == "broadcast" and len(shape) > 1:
                values = np.broadcast_to(values.take([0], tensor.order[0]), shape)
            drawn.append(values)
        return drawn

    def describe(self, name: str, shapes: Sequence[Shape]) -> str:
        """Write a call, with types and shapes in place of tensors."""
        stand_ins = [_Shown(t.type, shape) for t, shape in zip(self.inputs, shapes, strict=True)]
        return f"{name}({', '.join(repr(value)[:200] for value in self.arguments(stand_ins))})"


class _Shown:
    def __init__(self, type_name: str, shape: Shape) -> None:
        self.type, self.shape = type_name, shape

    def __repr__(self) -> str:
        return f"{self.type}{self.shape}"


def _memory_order(shape: Shape, strides: Shape) -> Shape:
    """List the axes from the outermost. The stride of an axis of length 1 says nothing."""
    telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    ranked = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in telling else axis for axis in range(len(shape)))


def _holds_two_values(values: Array, sample: Array) -> bool:
    return values.size > 3 and np.unique(sample).size <= 2 and np.unique(values).size == 2


def _structure_of(values: Array) -> str | None:
    """Name a property of an example that a kernel may rely on."""
    if values.size < 3 or values.min() == values.max():
        return None
    if values.shape[-1] > 1 and values.min() >= 0 and (np.abs(values.sum(-1) - 1) < 0.005).all():
        return "probabilities"
    if values.ndim < 2 or min(values.shape[-2:]) < 3:
        return None
    if not values[..., 1:, 0].any() and not np.tril(values, -1).any():
        return "upper"
    if not values[..., 0, 1:].any() and not np.triu(values, 1).any():
        return "lower"
    return "symmetric" if np.array_equal(values, values.swapaxes(-1, -2)) else None


def _holds_offsets(tensor: ExampleInput, lengths: set[int]) -> bool:
    """Say whether integers rise from 0 to a length, as the bounds of packed sequences do."""
    values = tensor.values
    if tensor.is_float or values.ndim != 1 or values.size < 2:
        return False
    return bool(values[0] == 0 and values[-1] in lengths and (values[1:] >= values[:-1]).all())


def _limit(tensor: ExampleInput, lengths: Mapping[int, int]) -> float:
    """Return the largest integer that stays valid, whichever axis these may be positions along."""
    if tensor.like.itemsize < 4:
        return math.inf
    top = int(tensor.values.max(initial=0))
    shrunk = [(old, new) for old, new in lengths.items() if new < old and top <= old]
    return min((new if top == old else new - 1 for old, new in shrunk), default=math.inf)


def _resized(values: Array, shape: Shape) -> Array:
    """Crop or stretch each axis."""
    for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
        if new != old:
            values = values.take(np.arange(new) if new < old else np.arange(new) * old // new, axis)
    return values


def _resized_mask(mask: Array, shape: Shape) -> Array:
    """Resize a mask, unless that hides or shows a whole row where the example never does."""
    resized = _resized(mask, shape)
    for old, new in ((mask, resized), (~mask, ~resized)) if mask.ndim else ():
        if new.all(-1).any() and not old.all(-1).any():
            raise Unsuitable("a mask would have a row of one value at this size")
    return resized
