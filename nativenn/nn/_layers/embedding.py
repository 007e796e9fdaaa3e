"""Looking vectors up by their ids."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import NDArray

from nativenn._arguments import Shape, integer
from nativenn._graph.tensor import Tensor
from nativenn.nn._layers.base import built_in
from nativenn.nn._layers.builtin import BuiltInLayer, checks_input, scope_of
from nativenn.nn._layers.context import InitContext
from nativenn.ops._indexing import embedding


@built_in
@dataclass(frozen=True)
class Embedding(BuiltInLayer):
    """The rows of ``weight``, ``(num_embeddings, embedding_dim)``, at integer ids of any shape.

    It starts standard normal. The row at ``padding_idx`` starts at zero, and gets no gradient.
    """

    num_embeddings: int
    embedding_dim: int
    _: KW_ONLY
    padding_idx: int | None = None

    _keeps_integers = True

    def __post_init__(self) -> None:
        self._check_setting("num_embeddings", integer, 1)
        self._check_setting("embedding_dim", integer, 1)
        if self.padding_idx is not None:
            self._check_setting(
                "padding_idx", integer, -self.num_embeddings, self.num_embeddings - 1
            )

    def _declare(self, ctx: InitContext, sizes: Shape) -> None:
        def draw(shape: Shape) -> NDArray[Any]:
            table = ctx.rng.standard_normal(shape)
            if self.padding_idx is not None:
                table[self.padding_idx] = 0
            return table

        ctx.add_param("weight", (self.num_embeddings, self.embedding_dim), draw)

    @checks_input
    def forward(self, x: Tensor) -> Tensor:
        scope = scope_of(self)
        padding = None if self.padding_idx is None else self.padding_idx % self.num_embeddings
        return embedding(scope.info.label, self.weight, scope.integers("ids", x), padding)
