"""A backend whose tensors are not arrays, as those of a GPU backend would not be."""

import nativenn
from nativenn.traits import Backend
from nativenn.traits._kernel import HOOKS, TRAITS
from tests.ops.examples import mapped

_NUMPY = nativenn.get_backend("numpy")


class Box:
    """Has a shape, a type and `reshape`, and fails if it is asked for anything else."""

    __slots__ = ("_array", "dtype", "shape")

    def __init__(self, array):
        self._array, self.dtype, self.shape = array, array.dtype, array.shape

    def reshape(self, shape):
        assert self._array.flags.c_contiguous
        return Box(self._array.reshape(shape))

    def __array__(self, *args, **kwargs):
        raise AssertionError("a tensor was taken for an array")

    def __bool__(self):
        raise AssertionError("a tensor was taken for a truth value")


def _unboxing(hook):
    def run(self, *args):
        return mapped(getattr(_NUMPY, hook)(*mapped(args, lambda box: box._array, Box)), Box)

    return run


class BoxStorage(Backend):
    """Holds boxes, and has no trait."""

    _empty, _clone, _load = map(_unboxing, ("_empty", "_clone", "_load"))
    _fill_scalar, _overlaps = map(_unboxing, ("_fill_scalar", "_overlaps"))
    _is_contiguous, _is_writable = map(_unboxing, ("_is_contiguous", "_is_writable"))

    def _is_tensor(self, value):
        return isinstance(value, Box)

    def _asarray(self, array):
        return Box(array)

    def _to_numpy(self, t):
        return t._array


# The fused hooks keep their default bodies, which therefore meet boxes too.
Boxed = type(
    "Boxed",
    (BoxStorage, *(t for t in TRAITS if not any(t in other.__bases__ for other in TRAITS))),
    {hook: _unboxing(hook) for hook in HOOKS if not HOOKS[hook].has_parts},
)
