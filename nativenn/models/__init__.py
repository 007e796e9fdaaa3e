"""Ready-made networks. Each but `from_pretrained` also takes `nn.Model`'s keywords."""

from typing import TYPE_CHECKING, Any

from nativenn import nn
from nativenn._arguments import Shape
from nativenn.models._decoder import Decoder
from nativenn.models._mobilenet import mobilenet_v2
from nativenn.models._resnet import resnet18, resnet50
from nativenn.nn._layers.gpt import GPT

__all__ = [
    "Decoder",
    "convnet",
    "from_pretrained",
    "gpt",
    "mlp",
    "mobilenet_v2",
    "resnet18",
    "resnet50",
    "small_cnn",
]

if TYPE_CHECKING:
    from nativenn.models._pretrained.load import from_pretrained
else:

    def __getattr__(name: str) -> object:
        """Import the families of text models on first use, so that other programs start sooner."""
        if name != "from_pretrained":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from nativenn.models._pretrained.load import from_pretrained

        return from_pretrained


def mlp(num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any) -> nn.Model:
    """Return a perceptron with hidden layers of 256 and 128 units."""
    hidden = [nn.Linear(256), nn.ReLU(), nn.Linear(128), nn.ReLU()]
    return nn.Model([nn.Flatten(), *hidden, nn.Linear(num_classes)], input_shape, **options)


def small_cnn(
    num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any
) -> nn.Model:
    """Return two stages of eight 3x3 filters with pooling, and a linear classifier."""
    stage = [nn.Conv2d(8, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Model([*stage, *stage, nn.Flatten(), nn.Linear(num_classes)], input_shape, **options)


def convnet(num_classes: int = 10, *, input_shape: Shape = (1, 28, 28), **options: Any) -> nn.Model:
    """Return stages of 32 and 64 5x5 filters with pooling, and 1024 hidden units with dropout."""
    layers: list[nn.Module] = []
    for filters in (32, 64):
        layers += [nn.Conv2d(filters, 5, padding="same"), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(1024), nn.ReLU(), nn.Dropout(0.4), nn.Linear(num_classes)]
    return nn.Model(layers, input_shape, **options)


def gpt(
    vocab_size: int,
    *,
    width: int,
    depth: int,
    heads: int,
    length: int,
    dropout: float = 0.0,
    **options: Any,
) -> nn.Model:
    """Return a causal transformer, from ids ``(N, T)`` to logits ``(N, T, vocab_size)``.

    ``T`` is at most ``length``. It has learned positions, ``depth`` blocks with GELU and the norm
    first, a last norm, and one table for both its embeddings and its logits. Train it on the next
    ids with ``nn.CrossEntropyLoss(axis=-1)``.
    """
    network = GPT(
        vocab_size=vocab_size, width=width, depth=depth, heads=heads, length=length, dropout=dropout
    )
    return nn.Model(network, nn.Input((length,), "int64"), **options)
