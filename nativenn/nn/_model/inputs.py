"""`Input`, and matching a batch to a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nativenn._arguments import Shape, converted, storage_type
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import current
from nativenn.nn._layers.tree import sample_shape
from nativenn.nn._model.data import Batch
from nativenn.nn._names import check_name, listed


@dataclass(frozen=True)
class Input:
    """One sample of a model's input: its shape, and an integer type or bool if it is no float.

    Floats always have the model's type, so ``dtype`` is ``None`` for them.
    """

    shape: int | Shape
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", sample_shape("Input", "shape", self.shape))
        if self.dtype is not None:
            is_bool = self.dtype in (bool, "bool", np.bool_)
            dtype = np.dtype(bool) if is_bool else storage_type("Input", self.dtype)
            object.__setattr__(self, "dtype", None if dtype.kind == "f" else dtype.name)


def _as_input(entry: object) -> Input:
    return entry if isinstance(entry, Input) else Input(sample_shape("Model", "input_shape", entry))


class Inputs:
    """What a model takes: one array, or a dict of them."""

    batched = True
    """Whether the first axis of each counts samples."""
    batch = 1
    """How many samples belong together. An imported graph may fix that."""
    declared = False
    """Whether an imported graph declares and checks them. Its free lengths are ``None``."""
    dynamic_axes: dict[str, dict[int, str]] | None = None
    """The axes that an export leaves free by default, besides the batch."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, Mapping):
            if not given:
                raise ValueError("Model: input_shape is an empty dict, but a model needs an input")
            self.names = [check_name("Model", name) for name in given]
            inputs = [_as_input(entry) for entry in given.values()]
        else:
            self.names = []
            inputs = [_as_input(given)]
        self.shapes: list[Shape] = [cast(Shape, each.shape) for each in inputs]
        self.dtypes: list[str | None] = [cast("str | None", each.dtype) for each in inputs]
        """The name of each input's type, or ``None`` for floats."""
        self.plain = not self.names and self.dtypes == [None]
        """Whether there is one input, of floats."""

    def named(self, values: list[Any]) -> Any:
        """Return one value for each input as users see them: alone, or in a dict."""
        return dict(zip(self.names, values, strict=True)) if self.names else values[0]

    def has_samples(self, x: Any) -> bool:
        """Say whether the first axis of each array in ``x`` counts the same samples.

        The inputs of an imported graph may differ in length, as queries and a memory do.
        """
        if self.declared and self.batched and isinstance(x, Mapping):
            return len({np.shape(array)[:1] for array in x.values()}) == 1
        return self.batched

    def given(self) -> Any:
        """Return the ``input_shape`` argument that makes these inputs again."""
        return self.named([*map(Input, self.shapes, self.dtypes)])

    def encode(self) -> Any:
        """Return the inputs as a checkpoint's JSON value."""
        if self.plain:
            return list(self.shapes[0])
        names: Sequence[str | None] = self.names if self.names else (None,)
        entries = [
            {"name": name, "shape": list(shape), "dtype": dtype}
            for name, shape, dtype in zip(names, self.shapes, self.dtypes, strict=True)
        ]
        return {"inputs": entries}

    @staticmethod
    def decode(saved: Any) -> Any:
        """Return the ``input_shape`` argument for a value that `encode` returned."""
        if not isinstance(saved, dict):
            return saved
        named = {entry["name"]: Input(entry["shape"], entry["dtype"]) for entry in saved["inputs"]}
        return named[None] if list(named) == [None] else named

    def trial_shapes(self, length: int) -> tuple[Shape, ...]:
        """Return the shapes of some batch that the model may take, with free axes of ``length``."""
        return tuple((2, *shape) for shape in self.shapes)

    def trace(self, shapes: Sequence[Shape]) -> list[Tensor]:
        """Add a batch of these shapes to the current trace, as the group ``x``."""
        trace = current()
        for shape in shapes:
            sample_shape("x", "a sample's shape", shape[1:])
        specs = map(Spec, shapes, (np.dtype(dtype or trace.dtype) for dtype in self.dtypes))
        return [trace.input(("x", i), spec) for i, spec in enumerate(specs)]

    def arrange(self, op: str, x: Batch) -> tuple[list[NDArray[Any]], tuple[Shape, ...]]:
        """Return a batch's arrays in order and in their types, with their shapes."""
        if not isinstance(x, dict):
            if self.plain:
                return [x], (x.shape,)
            if self.names:
                raise TypeError(f"{op}: x must be a dict with the inputs {listed(self.names)}")
            arrays = {"x": x}
        elif not self.names:
            raise TypeError(f"{op}: x is a dict, but the model has one input and takes an array")
        elif x.keys() != set(self.names):
            raise ValueError(f"{op}: x has {listed(x)}, but the model takes {listed(self.names)}")
        else:
            arrays = {f"x[{name!r}]": x[name] for name in self.names}
        typed = [
            array if dtype is None else converted(f"{op}: {name}", array, np.dtype(dtype))
            for (name, array), dtype in zip(arrays.items(), self.dtypes, strict=True)
        ]
        return typed, tuple([array.shape for array in typed])
