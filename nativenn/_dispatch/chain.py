"""Completing a partial backend with others."""

from collections import Counter
from typing import Any

from nativenn import traits
from nativenn._dispatch.calls import (
    METHODS,
    Arguments,
    invoke,
    is_written,
    map_tensors,
    returned,
    tensors,
)
from nativenn._dispatch.composite import TALLY_LOCK, Composite
from nativenn._dispatch.registry import get_backend
from nativenn.traits import Backend, Unsupported, Window
from nativenn.traits._catalog import TRAITS


class Chain(Composite):
    """A backend that gives each call to the first of ``backends`` that can run it.

    It has every trait that one of them has, and passes over a member that raises `Unsupported`.
    A fused operation is taken apart for an earlier member that has only some of its parts: in
    ``Chain(mine, "native")``, ``linear`` uses the ``gemm`` of ``mine``. Tensors are the first
    member's, and are copied for a member that has another tensor type.
    """

    calls: Counter[tuple[str, str]]
    """How often each ``(operation, member's name)`` has run."""

    def __init__(self, *backends: str | Backend[Any] | type[Backend[Any]]) -> None:
        if not backends:
            raise ValueError("Chain: no backend was given, but it needs at least one")
        members = tuple(map(get_backend, backends))
        super().__init__(members, (t for t in TRAITS if any(isinstance(m, t) for m in members)))
        self.calls = Counter()

    def report(self) -> str:
        """Return a table of who ran what, and how often."""
        with TALLY_LOCK:
            rows = [(op, name, str(count)) for (op, name), count in sorted(self.calls.items())]
        rows.insert(0, ("operation", "backend", "calls"))
        left, middle, right = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{op:{left}}  {name:{middle}}  {n:>{right}}" for op, name, n in rows)

    def _run(self, op: str, arguments: Arguments) -> Any:
        reasons = []
        for member in self._members:
            if isinstance(member, METHODS[op]):
                try:
                    result = self._run_on(member, op, arguments)
                except Unsupported as error:
                    reasons.append(f"{member.name}: {error}")
                    continue
                with TALLY_LOCK:
                    self.calls[op, member.name] += 1
                return result
            if isinstance(member, _parts(op, arguments)):
                return getattr(METHODS[op], op)(self, **arguments)
        raise Unsupported(f"{op}: no member of {self.name} can run it ({'; '.join(reasons)})")

    def _run_on(self, member: Backend[Any], op: str, arguments: Arguments) -> Any:
        if member is self._members[0]:
            return invoke(member, op, arguments)
        ours = tensors(op, arguments)
        if ours and all(member._is_tensor(t) or not self._is_tensor(t) for t in ours.values()):
            return invoke(member, op, arguments)
        moved = map_tensors(op, arguments, lambda _, t: member.asarray(self.to_numpy(t).copy()))
        result = invoke(member, op, moved)
        for label, t in tensors(op, moved).items():
            if is_written(op, label):
                self._members[0].load(ours[label], member.to_numpy(t))
        if result is None or isinstance(result, float):
            return result
        parts = tuple(
            ours[label] if label in ours else self.asarray(member.to_numpy(t))
            for label, t in returned(result).items()
        )
        return parts if isinstance(result, tuple) else parts[0]

    # The default bodies of the fused operations call these hooks, which go down the chain again.

    def _gemm(
        self: Any, out: Any, a: Any, b: Any, trans_a: bool, trans_b: bool, alpha: float, beta: float
    ) -> None:
        self.gemm(a, b, trans_a=trans_a, trans_b=trans_b, alpha=alpha, beta=beta, out=out)

    def _conv2d_forward(self: Any, out: Any, x: Any, w: Any, window: Window, groups: int) -> None:
        self.conv2d_forward(x, w, groups=groups, out=out, **_geometry(window))

    def _conv3d_forward(self: Any, out: Any, x: Any, w: Any, window: Window, groups: int) -> None:
        self.conv3d_forward(x, w, groups=groups, out=out, **_geometry(window))

    def _bias_add(self: Any, dst: Any, bias: Any, axis: int) -> None:
        self.bias_add(dst, bias, axis=axis)

    def _relu(self: Any, out: Any, x: Any) -> None:
        self.relu(x, out=out)

    def _scale(self: Any, dst: Any, factor: float) -> None:
        self.scale(dst, factor)

    def _axpy(self: Any, dst: Any, scale: float, a: Any) -> None:
        self.axpy(dst, scale, a)

    def _axpys(self: Any, dst: Any, scale: float, a: Any) -> None:
        self.axpys(dst, scale, a)

    def _maximum(self: Any, dst: Any, a: Any) -> None:
        self.maximum(dst, a)

    def _adam_p(self: Any, dst: Any, lr: float, moms: Any, vels: Any, eps: float) -> None:
        self.adam_p(dst, lr, moms, vels, eps)


def _parts(op: str, arguments: Arguments) -> tuple[type, ...]:
    """Return the traits of the simpler operations that this call fuses."""
    if op == "adam_step":
        amsgrad = arguments.get("max_vels") is not None
        return (traits.Axpy, traits.Axpys, traits.Scale) + (traits.Maximum,) * amsgrad
    if op not in ("linear", "conv2d_forward", "conv3d_forward"):
        return ()
    return (
        (traits.Gemm,) * (op == "linear")
        + (traits.Bias,) * (arguments.get("bias") is not None)
        + (traits.ReLU,) * (arguments.get("activation") is not None)
    )


def _geometry(window: Window) -> Arguments:
    return {"stride": window.stride, "padding": window.padding, "dilation": window.dilation}
