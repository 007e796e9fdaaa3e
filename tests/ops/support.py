"""The support table of docs/operations.md. ``python -m tests.ops.support`` rewrites it."""

import inspect
from pathlib import Path

import nativenn
from nativenn.traits._catalog import OPERATIONS
from tests.ops.examples import HOOKS, example, run

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
START, END = "<!-- generated: support table -->\n", "<!-- end of generated table -->\n"
BACKENDS = ("reference", "numpy", "native")


def default_of(hook):
    """Say what a trait offers a backend that leaves ``hook`` out."""
    function = getattr(HOOKS[hook], hook)
    if getattr(function, "__isabstractmethod__", False):
        return "required"
    return "optional" if "raise Unsupported" in inspect.getsource(function) else "fused"


def _hooks_of(op):
    if op.startswith("matmul"):
        return ["_gemm"]
    return list(dict.fromkeys([f"_{op}", f"_{op}".replace("forward", "fused")]))


def _cell(backend, op):
    """Run the operation in both types, and say which of them worked."""
    types = []
    for bits in (32, 64):
        try:
            run(backend, op, example(op, f"float{bits}"))
        except nativenn.Unsupported:
            continue
        types.append(f"f{bits}")
    inherited = any(getattr(type(backend), h) is getattr(HOOKS[h], h) for h in _hooks_of(op))
    return (", ".join(types) + " (default body)" * inherited) if types else "no"


def table():
    backends = [nativenn.get_backend(name) for name in BACKENDS]
    rows = [["Trait", "Operation", "Hook", *(f"`{name}`" for name in BACKENDS)], ["---"] * 6]
    for op, trait in OPERATIONS.items():
        hooks = ", ".join(f"`{hook}` ({default_of(hook)})" for hook in _hooks_of(op))
        rows.append([f"`{trait.__name__}`", f"`{op}`", hooks, *(_cell(b, op) for b in backends)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def fresh_page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + table() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
