"""Branches and loops, whose bodies are graphs."""

from nativenn.ops._control import gradients as gradients
from nativenn.ops._control.functions import cond, scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
