"""Losses."""

from nativenn.backends.reference._ieee import average
from nativenn.backends.reference._storage import Array, apply, lines, store_lines, values
from nativenn.backends.reference.activation import log_softmax, softmax
from nativenn.traits import CrossEntropy, Mse


class Loss(Mse[Array], CrossEntropy[Array]):
    def _scaled_square_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        apply(out, lambda a, b: scale * square_diff(a, b), a, b)

    def _scaled_diff(self, out: Array, a: Array, b: Array, scale: float) -> None:
        apply(out, lambda a, b: scale * (a - b), a, b)

    def _mse(self, a: Array, b: Array) -> float:
        return average(list(map(square_diff, values(a), values(b))))

    def _cross_entropy(self, grad: Array | None, logits: Array, labels: Array) -> float:
        examples = list(zip(lines(logits, 1), values(labels), strict=True))
        if grad is not None:
            slopes = (
                [(p - (c == label)) / len(examples) for c, p in enumerate(softmax(scores))]
                for scores, label in examples
            )
            store_lines(grad, 1, slopes)
        return average([0.0 - log_softmax(scores)[label] for scores, label in examples])


def square_diff(a: float, b: float) -> float:
    return (a - b) * (a - b)
