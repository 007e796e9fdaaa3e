"""What all the functions share: running at once on arrays, constants, and types."""

import numbers
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import (
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeGuard,
    TypeVar,
    cast,
    overload,
)

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nativenn._arguments import FLOATS, INT64, Shape, broadcast_shape, describe
from nativenn._dispatch.registry import get_backend
from nativenn._frames import users_line
from nativenn._graph.compiled import FunctionRunner, as_array
from nativenn._graph.lower import Backend, BackendTensor
from nativenn._graph.node import Calls, Gradients, Rule
from nativenn._graph.tensor import FUNCTIONS, Spec, Tensor
from nativenn._graph.trace import ACTIVE, current, operation
from nativenn._lengths import Length, present, symbols_in

BOOL = np.dtype(bool)
_FLOAT_TYPES = set(FLOATS)
Operand: TypeAlias = Tensor | ArrayLike
"""A tensor, an array-like or a number."""

_P = ParamSpec("_P")
_Result = TypeVar("_Result", covariant=True)


class Public(Protocol[_P, _Result]):
    """A function of `ops`. It returns tensors for a tensor, and arrays for arrays."""

    @overload
    def __call__(
        self, x: Tensor | Sequence[Tensor], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _Result: ...

    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def public(f: Callable[Concatenate[Any, _P], _Result]) -> Public[_P, _Result]:
    """Let a function of tensors take arrays too, and name the user's line in its errors."""

    @wraps(f)
    def function(*args: Any, **kwargs: Any) -> Any:
        trace = ACTIVE.get()
        try:
            if trace is None:
                return _runner().run(f.__name__, f, args, kwargs, key=f)
            return f(*args, **kwargs) if trace.recorder is None else trace.recorder(f, args, kwargs)
        except (ValueError, TypeError, IndexError) as error:
            place = f" ({users_line()})"
            if len(error.args) == 1 and not str(error).endswith(place):
                error.args = (f"{error}{place}",)
            raise

    FUNCTIONS[f.__name__] = function
    return cast("Public[_P, _Result]", function)


@cache
def _runner() -> FunctionRunner:
    return FunctionRunner(get_backend("native"))


def tensor(op: str, x: Operand) -> Tensor:
    """Return ``x`` as a tensor. A float constant gets the trace's type."""
    return x if isinstance(x, Tensor) else alike(op, x)[0]


def floats(op: str, *operands: Operand) -> list[Tensor]:
    """Return the operands as tensors of one float type."""
    return alike(op, *operands, floating=True)


def alike(op: str, *operands: Operand, floating: bool = False) -> list[Tensor]:
    """Return the operands as tensors of one type.

    That is the widest float tensor's, if there is one: constants and integers never widen it.
    """
    types = {x.dtype if type(x) is Tensor else None for x in operands}
    if len(types) == 1 and types <= _FLOAT_TYPES:
        return cast("list[Tensor]", list(operands))
    given = [x if isinstance(x, Tensor) else present_array(op, x) for x in operands]
    float_types = [x.dtype for x in given if isinstance(x, Tensor) and x.dtype in FLOATS]
    if float_types:
        dtype = max(float_types)
    elif floating or any(x.dtype in FLOATS for x in given):
        dtype = current().dtype
    else:
        dtype = _integer_type(operands, [x.dtype for x in given])
    return [
        astype(x, dtype) if isinstance(x, Tensor) else _constant(operand, x, dtype)
        for operand, x in zip(operands, given, strict=True)
    ]


def _integer_type(operands: Sequence[Operand], types: list[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the common type, which one of Python's integers widens only if it does not fit."""
    typed = [dtype for x, dtype in zip(operands, types, strict=True) if not _is_python_integer(x)]
    dtype = np.result_type(*typed) if typed else INT64
    for x in operands:
        if dtype == INT64 or not _is_python_integer(x):
            continue
        if dtype == BOOL or not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
            dtype = np.result_type(dtype, INT64)
    return dtype


def _is_python_integer(x: Any) -> TypeGuard[int]:
    return type(present(x)) is int


def present_array(op: str, x: object) -> NDArray[Any]:
    """Return an array-like as an array, with the present value of each `Length` in it."""
    return as_array(op, _present_values(x) if symbols_in(x) else x)


def _present_values(x: Any) -> object:
    return list(map(_present_values, x)) if isinstance(x, (tuple, list)) else present(x)


def numbers_in(x: Any) -> list[Any]:
    """Return the numbers of an array-like, in order. A `Length` stays one."""
    if isinstance(x, (tuple, list)):
        return [number for entry in x for number in numbers_in(entry)]
    # Arithmetic refuses a length whose trace has ended.
    return [x * 1] if isinstance(x, Length) else np.ravel(x).tolist()


def as_constant(op: str, x: object, dtype: np.dtype[Any]) -> Tensor:
    """Return a number or nested lists of them as a tensor. Lengths among them stay free."""
    return _constant(x, present_array(op, x), dtype)


def _constant(x: object, array: NDArray[Any], dtype: np.dtype[Any]) -> Tensor:
    if symbols_in(x):
        return lengths_op(values=tuple(numbers_in(x)), shape=array.shape, dtype=dtype)
    with np.errstate(over="ignore"):
        return current().constant(array.astype(dtype))


@operation(early=True)
def lengths_op(values: tuple[float, ...], shape: Shape, dtype: np.dtype[Any]) -> Spec:
    """A small tensor of numbers, of which some are lengths."""
    return Spec(shape, dtype)


def made_by(make: Callable[..., NDArray[Any]]) -> Rule:
    """Return the lowering of an operation without inputs, whose result is ``make(**options)``."""

    def lower(backend: Backend, out: BackendTensor, **options: object) -> Calls:
        yield lambda: backend._load(out, make(**options))

    return lower


def _lengths_in_numpy(values: Sequence[float], shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.array(values).astype(dtype).reshape(shape)


lengths_op.lowering(made_by(_lengths_in_numpy))


def filled(shape: Shape, value: float, dtype: np.dtype[Any]) -> Tensor:
    """Return a constant, which takes no memory until a plan is bound. Lengths stay free."""
    if symbols_in((shape, value)):
        return FUNCTIONS["broadcast_to"](as_constant("full", value, dtype), shape)
    return current().constant(np.broadcast_to(np.array(value, dtype), shape))


def is_number(x: Operand) -> TypeGuard[float]:
    """Say whether ``x`` is one number that is known while tracing, and the same at every length."""
    return isinstance(x, numbers.Real) and not isinstance(x, Length)


def tensor_type(op: str, dtype: DTypeLike) -> np.dtype[Any]:
    """Return ``dtype`` as one that a tensor may have."""
    wanted = np.dtype(dtype)
    if not (wanted in FLOATS or (wanted.kind in "biu" and wanted.isnative)):
        raise TypeError(
            f"{op}: dtype is {describe(str(wanted))}, but must be float32, float64, an integer "
            "type or bool"
        )
    return wanted


@public
def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """Return ``x`` in another type."""
    x, wanted = tensor("astype", x), tensor_type("astype", dtype)
    if x.dtype == wanted:
        return x
    mask = mask_behind(x)
    if mask is not None and mask.dtype == wanted:
        return mask
    return _convert(x, dtype=wanted)


@operation(name="astype")
def _convert(x: Tensor, dtype: np.dtype[Any], of_mask: bool = False) -> Spec:
    return Spec(x.shape, dtype)


_convert.on_host(lambda x, dtype, of_mask=False: x.astype(dtype))
_convert.gradient(lambda dy, y, x, dtype: [dy.astype(x.dtype)])


def from_mask(mask: Tensor) -> Tensor:
    """Return floats that are 0 or 1 as booleans. Where floats are wanted, the mask serves again.

    So ``where(x > 0, x, 0)`` stays on the backend, in one chain.
    """
    return _convert(mask, dtype=BOOL, of_mask=True)


def mask_behind(x: Operand) -> Tensor | None:
    """Return the mask that `from_mask` made ``x`` of, if it did."""
    node = current().producers.get(x) if isinstance(x, Tensor) else None
    return node.inputs[0] if node is not None and node.options.get("of_mask") else None


@operation()
def numpy(
    *inputs: Tensor, function: Callable[..., ArrayLike], spec: Spec, options: Sequence[object] = ()
) -> Spec:
    """Integer or boolean work."""
    return spec


numpy.on_host(lambda *arrays, function, spec, options=(): function(*arrays, *options))


def ufunc(name: str, *inputs: Tensor) -> Tensor:
    """Apply NumPy's function of this name on the host."""
    function, shape = getattr(np, name), broadcast_shape(name, *(t.shape for t in inputs))
    try:
        dtype = function(*(np.empty(0, t.dtype) for t in inputs)).dtype
    except TypeError:
        raise TypeError(f"{name}: it does not take {inputs[0].dtype} tensors") from None
    return numpy(*inputs, function=function, spec=Spec(shape, dtype))


@operation(view=True)
def passing(x: Tensor, *others: Tensor, backward: Callable[..., Gradients]) -> Tensor:
    """``x`` itself, with ``backward(dy, *others)`` as its rule for the gradient."""
    return x


passing.gradient(lambda dy, y, x, *others, backward: backward(dy, *others))


def no_gradient(dy: Tensor) -> list[None]:
    """The rule that marks a `passing` node as a stop."""
    return [None]


@public
def stop_gradient(x: Operand) -> Tensor:
    """Return ``x`` as a value that gradients take for a constant."""
    return passing(tensor("stop_gradient", x), backward=no_gradient)
