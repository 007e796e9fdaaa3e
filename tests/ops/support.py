"""The support table of docs/operations.md. ``python -m tests.ops.support`` rewrites it."""

from pathlib import Path

import nativenn
from nativenn.traits._kernel import HOOKS, KERNELS, TRAITS
from tests.ops.examples import example, run

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
START, END = "<!-- generated: support table -->\n", "<!-- end of generated table -->\n"
BACKENDS = ("reference", "numpy", "native")


def default_of(hook):
    """Say what a trait offers a backend that leaves ``hook`` out."""
    if HOOKS[hook].has_parts:
        return "fused"
    return "optional" if HOOKS[hook].kernel.optional else "required"


def _hooks_of(op):
    return list(filter(None, (KERNELS[op].hook, KERNELS[op].fused)))


def _cell(backend, op):
    """Run the operation in both types, and say which of them worked."""
    types = []
    for bits in (32, 64):
        try:
            run(backend, op, example(op, f"float{bits}"))
        except nativenn.Unsupported:
            continue
        types.append(f"f{bits}")
    inherited = any(getattr(type(backend), h) is HOOKS[h].default for h in _hooks_of(op))
    if not types:
        return "no"
    return ", ".join(types) + (" (default body)" if inherited else "")


def table():
    backends = [nativenn.get_backend(name) for name in BACKENDS]
    rows = [["Trait", "Operation", "Hook", *(f"`{name}`" for name in BACKENDS)], ["---"] * 6]
    pairs = [(op, trait) for trait in TRAITS for op in KERNELS if KERNELS[op].trait is trait]
    for op, trait in pairs:
        hooks = ", ".join(f"`{hook}` ({default_of(hook)})" for hook in _hooks_of(op))
        rows.append([f"`{trait.__name__}`", f"`{op}`", hooks, *(_cell(b, op) for b in backends)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def fresh_page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + table() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
