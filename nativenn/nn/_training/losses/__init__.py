"""Losses. A loss is any callable ``(backend, output, target) -> (float, gradient)``.

The built-in ones and those of ``@nn.loss`` are traced into the model's graph. Any other callable
is one opaque node there.
"""

from nativenn.nn._training.losses.base import BuiltInLoss
from nativenn.nn._training.losses.cross_entropy import CrossEntropyLoss
from nativenn.nn._training.losses.ctc import CTCLoss
from nativenn.nn._training.losses.elementwise import BCEWithLogitsLoss, HuberLoss, L1Loss, MseLoss
from nativenn.nn._training.losses.traced import Loss, loss

MSELoss = MseLoss  # PyTorch's spelling

__all__ = [
    "LOSSES",
    "BCEWithLogitsLoss",
    "BuiltInLoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "L1Loss",
    "Loss",
    "MSELoss",
    "MseLoss",
    "loss",
]

LOSSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (BCEWithLogitsLoss, CrossEntropyLoss, CTCLoss, HuberLoss, L1Loss, MseLoss)
}
