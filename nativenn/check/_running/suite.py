"""The checker's cases as pytest tests."""

from typing import Any, ClassVar

from nativenn.check._cases._case import select_operations
from nativenn.check._report import Report
from nativenn.check._running.backend import BackendLike, check_backend
from nativenn.traits._kernel import KERNELS


class BackendTests:
    """Subclass this in a pytest module, and set `backend`, to get one test for each operation.

    The test of an operation that the backend lacks is skipped. One more fails if all of them are.
    That of an operation whose only failures are waived is an expected failure.
    """

    backend: ClassVar[BackendLike]
    """A backend, its class or its name."""
    options: ClassVar[dict[str, Any]] = {}
    """Keywords for `check_backend`, such as ``seed`` or ``quick``. ``ops`` selects the tests."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        """Tell pytest the operations."""
        if "operation" in metafunc.fixturenames:
            metafunc.parametrize("operation", select_operations(self.options.get("ops")))

    def test_operation(self, operation: str) -> None:
        """Run every case of one operation."""
        import pytest

        report = self._check(operation)
        if report.failures:
            pytest.fail(report.summary(), pytrace=False)
        if report.outcomes[operation].waived:
            pytest.xfail(report.summary())
        if not report.ok:
            pytest.skip("; ".join(report.outcomes[operation].skipped))

    def test_some_operation_runs(self) -> None:
        """Fail if there is nothing to check. Storage alone counts only if nothing else is asked."""
        import pytest

        names = select_operations(self.options.get("ops"))
        kernels = [name for name in names if not KERNELS[name].storage] or names
        if all(self._check(name).outcomes[name].status == "skipped" for name in kernels):
            pytest.fail("no operation ran: the backend has or supports none of them", pytrace=False)

    def _check(self, operation: str) -> Report:
        options: dict[str, Any] = self.options | {"ops": operation}
        return check_backend(self.backend, **options)
