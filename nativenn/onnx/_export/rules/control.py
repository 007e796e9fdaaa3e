"""Branches and loops. A rule gets the graph of each body before its other arguments."""

import numpy as np

from nativenn.onnx._description import Branch, ValueInfo
from nativenn.onnx._export.builder import Builder, Symbol
from nativenn.onnx._export.rules.table import rule

WITH_BODIES = ("cond", "scan", "while_loop")
"""These rules take a node, and not the call, whose functions make calls of their own."""


@rule
def cond(b: Builder, if_true: Branch, if_false: Branch, p: Symbol) -> list[str]:
    return b.several(len(if_true.outputs), "If", p, then_branch=if_true, else_branch=if_false)


@rule
def scan(b: Builder, body: Branch, *given: Symbol) -> list[str]:
    pairs = zip(given, body.inputs, strict=True)
    stacks = sum(x.ndim > len(port.shape) for x, port in pairs)
    return b.several(len(body.outputs), "Scan", *given, body=body, num_scan_inputs=stacks)


@rule
def while_loop(b: Builder, body: Branch, goes_on: Symbol, *carry: Symbol) -> list[str]:
    counter = ValueInfo(b.names.fresh("/step"), "int64", ())
    body = body._replace(inputs=(counter, *body.inputs))
    last = b.several(len(carry), "Loop", None, goes_on, *carry, body=body)
    return [b.constant(np.array(False)), *last]
