"""A backend whose tensors are not arrays, as those of a GPU backend would not be."""

import nativenn
from nativenn.traits._catalog import TRAITS
from tests.ops.examples import HOOKS, mapped
from tests.ops.support import default_of

_NUMPY = nativenn.get_backend("numpy")
_STORAGE = ["_empty", "_clone", "_fill_scalar", "_is_contiguous", "_is_writable", "_overlaps"]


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


# The fused hooks keep their default bodies, which therefore meet boxes too.
Boxed = type(
    "Boxed",
    tuple(t for t in TRAITS if not any(t in other.__bases__ for other in TRAITS)),
    {
        **{hook: _unboxing(hook) for hook in HOOKS if default_of(hook) != "fused"},
        **{hook: _unboxing(hook) for hook in [*_STORAGE, "_load"]},
        "_is_tensor": lambda self, value: isinstance(value, Box),
        "_asarray": lambda self, array: Box(array),
        "_to_numpy": lambda self, t: t._array,
    },
)
