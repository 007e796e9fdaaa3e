"""Optimizers, with PyTorch's formulas and defaults."""

from nativenn.optim._optimizer import Optimizer
from nativenn.optim._rules import Adam, AdamW, RmsProp, Sgd

__all__ = ["Adam", "AdamW", "Optimizer", "RmsProp", "Sgd"]
