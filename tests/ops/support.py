"""The table of hooks in docs/operations.md. ``python -m tests.ops.support`` rewrites it."""

from pathlib import Path

from nativenn.traits._kernel import HOOKS, KERNELS, TRAITS

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
START, END = "<!-- generated: support table -->\n", "<!-- end of generated table -->\n"


def default_of(hook):
    """Say what a trait offers a backend that leaves ``hook`` out."""
    if HOOKS[hook].has_parts:
        return "fused"
    return "optional" if HOOKS[hook].kernel.optional else "required"


def table():
    kernels = [kernel for kernel in KERNELS.values() if kernel.trait in TRAITS]
    hooks = {hook for kernel in kernels for hook in (kernel.hook, kernel.fused) if hook}
    lines = ["| Kind | Hooks |", "|---|---|"]
    for kind in ("fused", "optional"):
        names = ", ".join(f"`{hook}`" for hook in sorted(hooks) if default_of(hook) == kind)
        lines.append(f"| {kind.capitalize()} | {names} |")
    return "\n".join(lines) + "\n"


def fresh_page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + table() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
