"""`Layer`: a layer whose passes are Python of its own."""

from typing import Any, ClassVar

from nativenn._arguments import Shape
from nativenn._lengths import fixed
from nativenn.nn._layers.base import Part
from nativenn.nn._layers.context import Context, InitContext
from nativenn.nn._layers.opaque import opaque_forward, private_copy
from nativenn.nn._layers.scope import Scope
from nativenn.nn._layers.tree import sample_shape
from nativenn.nn._names import check_name


class Layer(Part):
    """A layer with a backward pass of its own: a frozen dataclass of settings, with no tensors.

    Shapes leave out the batch axis, and tensors have it. A subclass defines `forward`, and those
    of the other methods that it needs. It may change the tensors that it is given.
    """

    requires: ClassVar[tuple[type, ...]] = ()
    """The traits that it needs. A model checks them when it is built."""

    def output_shape(self, input_shape: Shape) -> Shape:
        """Return one sample's shape after this layer, or raise `ValueError` if it does not fit."""
        return input_shape

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        """Declare parameters and state, with ``ctx.add_param`` and ``ctx.add_state``."""

    def forward(self, ctx: Context, x: Any) -> Any:
        """Return the output for a batch, and leave in ``ctx.saved`` what the gradients need."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward_input(self, ctx: Context, dy: Any) -> Any:
        """Return the gradient of the input."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward_input")

    def backward_params(self, ctx: Context, dy: Any) -> None:
        """Overwrite ``ctx.grads``. This runs before `backward_input`."""
        if ctx.params:
            raise NotImplementedError(f"{type(self).__name__} does not define backward_params")

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        self.init(ctx, sizes)
        for name in (*ctx.params, *ctx.state):
            check_name("init", name)

    def _trace(self, scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
        x = scope.floats(scope.one_tensor(*args, **kwargs))
        with scope.blaming(x):
            if not x.ndim:
                raise ValueError("it needs a batch axis")
            # A subclass's methods get plain numbers, which fixes a sample's free lengths.
            sample = x.shape[1:]
            if type(self).output_shape is not Layer.output_shape:
                sample = self.output_shape(fixed(sample))
            sample = sample_shape("output_shape", "its result", sample)
            scope.declare(() if type(self).init is Layer.init else fixed(x.shape[1:]))
        output, _ = opaque_forward(
            private_copy(x, scope.runtime),
            scope.runtime,
            *map(scope.tensor, scope.info.params),
            shape=(x.shape[0], *sample),
            info=scope.info,
            key=scope.next_key(),
            training=scope.training,
            backward=scope.tracer.backward,
        )
        return output
