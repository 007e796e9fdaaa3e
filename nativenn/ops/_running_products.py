"""Products along an axis, by NumPy. Their gradients are right at zeros too."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._graph.node import Gradients
from nativenn._graph.tensor import Spec, Tensor
from nativenn._graph.trace import operation
from nativenn.ops._base import filled
from nativenn.ops._indexing import flip
from nativenn.ops._movement import concat, expand_dims


@operation(host_rule=np.prod)
def reduce_prod(x: Tensor, axis: int) -> Spec:
    return Spec((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)


@reduce_prod.gradient
def _prod_gradients(dy: Tensor, y: Tensor, x: Tensor, axis: int) -> Gradients:
    after = flip(products_before(flip(x, axis), axis), axis)
    return [expand_dims(dy, axis) * (products_before(x, axis) * after)]


@operation(host_rule=np.cumprod)
def cumprod(x: Tensor, axis: int) -> Tensor:
    return x


def products_before(x: Tensor, axis: int) -> Tensor:
    """Return the product of the elements before each, which is 1 for the first."""
    ones = filled((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1, x.dtype)
    products = cumprod(concat([ones, x], axis), axis=axis)
    return products[(slice(None),) * axis + (slice(-1),)].reshape(x.shape)


@operation()
def _cumprod_grad(dy: Tensor, x: Tensor, axis: int) -> Tensor:
    return x


@_cumprod_grad.on_host
def _cumprod_grad_in_numpy(dy: NDArray[Any], x: NDArray[Any], axis: int) -> NDArray[Any]:
    """Divide each element out of the products that hold it. The first zero is left out instead."""

    def slopes(factors: NDArray[Any]) -> NDArray[Any]:
        terms = np.flip(dy * factors.cumprod(axis), axis)
        return np.asarray(np.flip(terms.cumsum(axis), axis) / factors)

    zeros_so_far = (x == 0).cumsum(axis)
    is_first_zero = (x == 0) & (zeros_so_far == 1)
    at_zeros = np.where(is_first_zero, slopes(np.where(is_first_zero, 1, x)), 0)
    return np.where(zeros_so_far == 0, slopes(x), at_zeros)


cumprod.gradient(lambda dy, y, x, axis: [_cumprod_grad(dy, x, axis=axis)])
