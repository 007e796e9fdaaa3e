"""Optimizers, with PyTorch's formulas and defaults."""

from nativenn.optim._optimizer import Optimizer
from nativenn.optim._rules import Adam, AdamW, RmsProp, Sgd
from nativenn.optim._schedules import cosine

SGD, RMSprop = Sgd, RmsProp

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "RmsProp", "Sgd", "cosine"]
