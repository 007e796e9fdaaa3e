"""Element-wise arithmetic and copies."""

from itertools import chain, islice

from nativenn import traits
from nativenn.backends.reference._storage import Array, apply, chunks, store, values
from nativenn.backends.reference.broadcast import DEFINITIONS


class Elementwise(
    traits.Axpy[Array],
    traits.Axpys[Array],
    traits.Maximum[Array],
    traits.Scale[Array],
    traits.Add[Array],
    traits.Sub[Array],
    traits.Mul[Array],
    traits.Copy[Array],
    traits.Concat[Array],
    traits.Dropout[Array],
    traits.DropoutMask[Array],
):
    def _axpy(self, dst: Array, scale: float, a: Array) -> None:
        apply(dst, lambda dst, a: dst + scale * a, dst, a)

    def _axpys(self, dst: Array, scale: float, a: Array) -> None:
        apply(dst, lambda dst, a: dst + scale * a * a, dst, a)

    def _scale(self, dst: Array, factor: float) -> None:
        apply(dst, lambda dst: dst * factor, dst)

    def _add(self, dst: Array, a: Array) -> None:
        apply(dst, DEFINITIONS["add"], dst, a)

    def _sub(self, out: Array, a: Array, b: Array) -> None:
        apply(out, DEFINITIONS["subtract"], a, b)

    def _mul(self, dst: Array, a: Array) -> None:
        apply(dst, DEFINITIONS["multiply"], dst, a)

    def _maximum(self, dst: Array, a: Array) -> None:
        apply(dst, DEFINITIONS["maximum"], dst, a)

    def _copy(self, dst: Array, a: Array) -> None:
        apply(dst, DEFINITIONS["copy"], a)

    def _concat(self, out: Array, tensors: tuple[Array, ...], axis: int) -> None:
        rows = zip(*(chunks(t, axis) for t in tensors if t.size), strict=True)
        store(out, (v for row in rows for v in chain(*row)))

    def _split(self, out: tuple[Array, ...], x: Array, axis: int) -> None:
        rows = [iter(row) for row in chunks(x, axis)]
        for part in out:
            store(part, (v for row in rows for v in islice(row, part.size // len(rows))))

    def _dropout(self, out: Array, x: Array, rate: float, seed: int) -> None:
        drop(out, x, [is_kept(i, rate, seed) for i in range(x.size)], rate)

    def _dropout_with_mask(self, y: Array, mask: Array, x: Array, rate: float, seed: int) -> None:
        kept = [is_kept(i, rate, seed) for i in range(x.size)]
        bits = [1 << i % 8 if keep else 0 for i, keep in enumerate(kept)]
        store(mask, (sum(bits[i : i + 8]) for i in range(0, x.size, 8)))
        drop(y, x, kept, rate)

    def _dropout_by_mask(self, out: Array, x: Array, mask: Array, rate: float) -> None:
        entries = values(mask)
        drop(out, x, [bool(entries[i // 8] & 1 << i % 8) for i in range(x.size)], rate)


def drop(out: Array, x: Array, kept: list[bool], rate: float) -> None:
    store(out, (v * factor(keep, rate) for v, keep in zip(values(x), kept, strict=True)))


def dropout_factor(position: int, rate: float, seed: int) -> float:
    """Return what dropout multiplies the element at this flat position by."""
    return factor(is_kept(position, rate, seed), rate)


def factor(kept: bool, rate: float) -> float:
    return 1 / (1 - rate) if kept and rate < 1 else 0.0


def is_kept(position: int, rate: float, seed: int) -> bool:
    h = mix((mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) % 2**64)
    return (h >> 11) / 2**53 >= rate


def mix(z: int) -> int:
    """SplitMix64's finaliser."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)
