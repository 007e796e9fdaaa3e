"""Looking vectors up by their ids."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn import traits
from nativenn._arguments import INT64, Shape, converted, integer
from nativenn._graph.tensor import Spec, Tensor
from nativenn.nn._layers.base import Format2Layer, built_in, is_traced
from nativenn.nn._layers.context import InitContext
from nativenn.nn._layers.scope import Scope
from nativenn.ops._base import numpy
from nativenn.ops._indexing import embedding


@built_in
@dataclass(frozen=True)
class Embedding(Format2Layer):
    """The rows of ``weight``, ``(num_embeddings, embedding_dim)``, at integer ids of any shape.

    It starts standard normal. The row at ``padding_idx`` starts at zero, and gets no gradient.
    """

    num_embeddings: int
    embedding_dim: int
    _: KW_ONLY
    padding_idx: int | None = None

    requires = (traits.Gather,)
    _keeps_integers = True

    def __post_init__(self) -> None:
        self._settle("num_embeddings", integer, 1)
        self._settle("embedding_dim", integer, 1)
        if self.padding_idx is not None:
            self._settle("padding_idx", integer, -self.num_embeddings, self.num_embeddings - 1)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.embedding_dim)

    def init(self, ctx: InitContext, input_shape: Shape) -> None:
        def draw(shape: Shape) -> NDArray[Any]:
            table = ctx.rng.standard_normal(shape)
            if self.padding_idx is not None:
                table[self.padding_idx] = 0
            return table

        ctx.add_param("weight", (self.num_embeddings, self.embedding_dim), draw)

    def _trace(self, scope: Scope, x: Tensor) -> Any:
        op = scope.info.label
        if x.dtype.kind == "f" and not is_traced(scope.info.layer):
            x = numpy(x, function=_as_ids, spec=Spec(x.shape, INT64), options=(op,))
        padding = None if self.padding_idx is None else self.padding_idx % self.num_embeddings
        return embedding(op, scope.tensor("weight"), scope.integers("ids", x), padding)


def _as_ids(floats: NDArray[Any], op: str) -> NDArray[Any]:
    """Recover the ids that a custom layer's ``forward`` was given, as floats like any input."""
    if (floats >= 2 / np.finfo(floats.dtype).eps).any():
        raise ValueError(
            f"{op}: a custom layer gets its ids as {floats.dtype}, which cannot tell "
            f"{floats.max():.0f} from its neighbours; call the Embedding from an nn.Module"
        )
    return converted(f"{op}: x", floats, INT64)
