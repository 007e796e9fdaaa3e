"""The checker's cases as pytest tests."""

from typing import Any, ClassVar

from nativenn.check._case import select_operations
from nativenn.check._run import BackendLike, check_backend


class BackendTests:
    """Subclass this in a pytest module, and set `backend`, to get one test for each operation.

    The test of an operation that the backend lacks is skipped.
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

        options: dict[str, Any] = self.options | {"ops": operation}
        report = check_backend(self.backend, **options)
        if report.failures:
            pytest.fail(report.summary(), pytrace=False)
        if not report.ok:
            pytest.skip("; ".join(report.outcomes[operation].skipped))
