"""GPT-2."""

from nativenn import Tensor, nn, ops
from nativenn.models._pretrained.base import Attend, CausalBackbone, from_heads, to_heads
from nativenn.models._pretrained.config import ACTIVATIONS, Config
from nativenn.nn._layers.base import built_in


class Projection(nn.Module):
    """A linear layer whose weight is ``(inputs, outputs)``, as GPT-2's files have it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight, self.bias = nn.Parameter((inputs, outputs)), nn.Parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = x @ self.weight + self.bias
        return output


class GPT2Block(nn.Module):
    def __init__(self, settings: Config, norm: nn.LayerNorm) -> None:
        width = settings.count("n_embd")
        inner = settings.count("n_inner", 4 * width)
        self.ln_1 = norm
        self.attn = {"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)}
        self.ln_2 = norm
        self.mlp = {"c_fc": Projection(width, inner), "c_proj": Projection(inner, width)}
        self.heads = settings.divisor("n_head", width)
        self.activation = settings.choice("activation_function", "gelu_new", ACTIVATIONS)
        self.dropout = settings.dropout("resid_pdrop", 0.1)

    def forward(self, x: Tensor, attend: Attend, scale: float) -> Tensor:
        joined = self.attn["c_attn"](self.ln_1(x))
        q, k, v = (to_heads(t, self.heads) for t in ops.split(joined, 3, axis=2))
        heads = attend(q, k, v, scale=scale)
        x = x + ops.dropout(self.attn["c_proj"](from_heads(heads)), self.dropout)
        hidden = ACTIVATIONS[self.activation](self.mlp["c_fc"](self.ln_2(x)))
        output: Tensor = x + ops.dropout(self.mlp["c_proj"](hidden), self.dropout)
        return output


@built_in
class GPT2Model(CausalBackbone):
    """Learned positions, and blocks that start each branch with a layer norm."""

    prefix, table_name, ties_by_default = "transformer", "wte", True

    def set_up(self, settings: Config) -> None:
        self.width, depth = settings.count("n_embd"), settings.depth("n_layer")
        self.max_length = settings.count("n_positions")
        self.dropout = settings.dropout("embd_pdrop", 0.1)
        self.attention_dropout = settings.dropout("attn_pdrop", 0.1)
        norm = nn.LayerNorm(eps=settings.number("layer_norm_epsilon", 1e-5))
        block = GPT2Block(settings, norm)
        self.wte = nn.Embedding(settings.count("vocab_size"), self.width)
        self.wpe = nn.Embedding(self.max_length, self.width)
        self.h, self.ln_f = [block] * depth, norm
        head_width = self.width // block.heads
        scale = head_width**-0.5 if settings.flag("scale_attn_weights", True) else 1.0
        by_depth = settings.flag("scale_attn_by_inverse_layer_idx", False)
        self.scales = [scale / (index + 1) if by_depth else scale for index in range(depth)]

    def states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = ops.dropout(self.wte(ids) + self.wpe(positions), self.dropout)
        for block, scale in zip(self.h, self.scales, strict=True):
            x = block(x, attend, scale)
        output: Tensor = self.ln_f(x)
        return output
