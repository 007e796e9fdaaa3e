"""Llama, and Qwen2 and Qwen3, which add biases, sliding windows and norms of the heads."""

from nativenn import Tensor, nn
from nativenn.models._pretrained.base import Attend, CausalBackbone, from_heads, to_heads
from nativenn.models._pretrained.config import ACTIVATIONS, Config
from nativenn.models._pretrained.rope import Rope
from nativenn.nn._layers.base import built_in
from nativenn.ops._rotary import rotate_halves

_LAYER_TYPES = ("full_attention", "sliding_attention")


class LlamaAttention(nn.Module):
    def __init__(self, settings: Config, norm: nn.RMSNorm) -> None:
        family, width = settings.get("model_type"), settings.count("hidden_size")
        self.heads = settings.count("num_attention_heads")
        self.key_heads = settings.divisor("num_key_value_heads", self.heads, self.heads)
        self.head_width = settings.count(
            "head_dim", 128 if family == "qwen3" else width // self.heads
        )
        bias = family == "qwen2" or settings.flag("attention_bias", False)
        self.q_proj = nn.Linear(self.heads * self.head_width, bias=bias)
        self.k_proj = self.v_proj = nn.Linear(self.key_heads * self.head_width, bias=bias)
        self.o_proj = nn.Linear(width, bias=bias and family != "qwen2")
        self.q_norm = self.k_norm = norm if family == "qwen3" else None

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the values."""
        q = self.q_proj(x).reshape(*x.shape[:2], self.heads, self.head_width)
        k = self.k_proj(x).reshape(*x.shape[:2], self.key_heads, self.head_width)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate_halves(t, *angles).transpose(0, 2, 1, 3) for t in (q, k))
        return q, k, to_heads(self.v_proj(x), self.key_heads)


class LlamaBlock(nn.Module):
    def __init__(self, settings: Config, norm: nn.RMSNorm) -> None:
        bias = settings.get("model_type") == "llama" and settings.flag("mlp_bias", False)
        inner = nn.Linear(settings.count("intermediate_size"), bias=bias)
        outer = nn.Linear(settings.count("hidden_size"), bias=bias)
        self.self_attn = LlamaAttention(settings, norm)
        self.mlp = {"gate_proj": inner, "up_proj": inner, "down_proj": outer}
        self.input_layernorm = self.post_attention_layernorm = norm
        self.activation = settings.choice("hidden_act", "silu", ACTIVATIONS)

    def forward(
        self, x: Tensor, angles: tuple[Tensor, Tensor], attend: Attend, window: int | None
    ) -> Tensor:
        q, k, v = self.self_attn(self.input_layernorm(x), angles)
        heads = attend(q, k, v, window=window)
        x = x + self.self_attn.o_proj(from_heads(heads))
        normed = self.post_attention_layernorm(x)
        gate = ACTIVATIONS[self.activation](self.mlp["gate_proj"](normed))
        output: Tensor = x + self.mlp["down_proj"](gate * self.mlp["up_proj"](normed))
        return output


@built_in
class LlamaModel(CausalBackbone):
    """Blocks with rotary positions, grouped heads, a gated perceptron and RMS norms."""

    prefix, table_name, ties_by_default = "model", "embed_tokens", False

    def set_up(self, settings: Config) -> None:
        self.width, depth = settings.count("hidden_size"), settings.depth("num_hidden_layers")
        self.max_length = settings.count("max_position_embeddings")
        self.attention_dropout = settings.dropout("attention_dropout", 0)
        norm = nn.RMSNorm(eps=settings.number("rms_norm_eps", 1e-6))
        block = LlamaBlock(settings, norm)
        self.embed_tokens = nn.Embedding(
            settings.count("vocab_size"), self.width, padding_idx=settings.padding_id()
        )
        self.layers, self.norm = [block] * depth, norm
        self.rope = Rope(settings, block.self_attn.head_width, self.max_length)
        self.windows = _windows(settings, depth)

    def states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.embed_tokens(ids)
        angles = self.rope.tables(positions, x.dtype)
        for block, window in zip(self.layers, self.windows, strict=True):
            x = block(x, angles, attend, window)
        output: Tensor = self.norm(x)
        return output


def _windows(settings: Config, depth: int) -> list[int | None]:
    """Return how many keys each layer sees, or ``None`` where it sees all."""
    if settings.get("model_type") == "llama":
        return [None] * depth
    window = None
    if settings.flag("use_sliding_window", False) and not settings.is_null("sliding_window"):
        window = settings.count("sliding_window", 4096)
    kinds = settings.get("layer_types")
    if kinds is None:
        first = settings.count("max_window_layers", 28, low=0)
        return [window if index >= first else None for index in range(depth)]
    allowed = _LAYER_TYPES if window else _LAYER_TYPES[:1]
    if not isinstance(kinds, list) or len(kinds) != depth or any(k not in allowed for k in kinds):
        raise ValueError(
            f"config.json: layer_types must have {' or '.join(allowed)} for each of {depth} layers"
        )
    return [window if kind == "sliding_attention" else None for kind in kinds]
