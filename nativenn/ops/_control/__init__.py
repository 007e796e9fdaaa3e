"""Branches and loops, whose bodies are graphs.

`cond`, `scan` and `while_loop` are one node each, whose options hold a `Body` for each function.
`_graph.bodies` traces a body, `hoisting` moves work out of it, and `gradients` traces a backward
body. `_passes.bodies` optimises it, packs its weights before the loop, and makes its buffers
results of the node, so that they lie in the arena. `_graph.loops` runs it: hooks get each step's
rows where they lie in their stacks, and other nodes get copies.
"""

from nativenn.ops._control import gradients as gradients
from nativenn.ops._control.functions import cond, scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
