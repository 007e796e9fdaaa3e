"""Matrix products and biases."""

from nativenn.backends.reference._ieee import dot, total
from nativenn.backends.reference._storage import Array, channels, lines, store, store_lines, values
from nativenn.backends.reference.activation import activate
from nativenn.traits import Linear


class Linalg(Linear[Array]):
    def _gemm(
        self,
        out: Array,
        a: Array,
        b: Array,
        trans_a: bool,
        trans_b: bool,
        alpha: float,
        beta: float,
    ) -> None:
        if not out.size:
            return
        stacks = (out, a, b) if out.ndim == 3 else (out[None], a[None], b[None])
        for c, left, right in zip(*stacks, strict=True):
            rows = (left.T if trans_a else left).tolist()
            columns = (right if trans_b else right.T).tolist()
            result = [alpha * dot(row, column) for row in rows for column in columns]
            if beta != 0:
                result = [new + beta * old for new, old in zip(result, values(c), strict=True)]
            store(c, result)

    def _bias_add(self, dst: Array, bias: Array, axis: int) -> None:
        shifts = values(bias)
        sums = ([v + b for v, b in zip(line, shifts, strict=True)] for line in lines(dst, axis))
        store_lines(dst, axis, sums)

    def _bias_grad(self, out: Array, d: Array, axis: int) -> None:
        store(out, map(total, channels(d, axis)))

    def _linear(
        self, out: Array, x: Array, w: Array, bias: Array | None, activation: str | None
    ) -> None:
        if not out.size:
            return
        shifts = [0.0] * len(w) if bias is None else values(bias)
        units = list(zip(w.tolist(), shifts, strict=True))
        sums = (dot(sample, weights) + shift for sample in x.tolist() for weights, shift in units)
        store(out, (activate(v, activation) for v in sums))
