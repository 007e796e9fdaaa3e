"""A call of a hook as data, which a plan binds and a composite backend intercepts."""

from collections.abc import Callable
from typing import Any

from nativenn.traits._kernel import HOOKS, KERNELS, Arguments, Kernel

BoundCall = Callable[[], object]
"""A function that has all of its arguments."""


class Cell:
    """Holds a Python object that differs from run to run, such as a seed or a loss."""

    shape = ()

    def __init__(self, value: Any = None) -> None:
        self.value = value


class KernelCall:
    """A hook's name and its arguments, which are known to be right.

    An argument that is a `Cell` is read each time that the call is made, and what the hook returns
    is stored in ``result``. ``operation`` names the public method, where several share the hook.
    """

    __slots__ = ("args", "hook", "operation", "result")

    def __init__(
        self, hook: str, *args: Any, operation: str | None = None, result: Cell | None = None
    ) -> None:
        self.hook, self.args, self.operation, self.result = hook, args, operation, result

    @property
    def kernel(self) -> Kernel:
        """The operation that it is a call of."""
        return KERNELS[self.operation] if self.operation else HOOKS[self.hook].kernel

    def present_args(self) -> list[Any]:
        """Return the arguments, with each cell's present value."""
        return [arg.value if isinstance(arg, Cell) else arg for arg in self.args]

    def public_arguments(self) -> Arguments:
        """Return the arguments by which the public method would make this call now."""
        return self.kernel.public_arguments(self.hook, self.present_args())
