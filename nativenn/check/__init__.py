"""Finding out whether a backend is right, and where it is wrong."""

from nativenn.check._case import Case, list_cases, list_operations
from nativenn.check._compare import Mismatch
from nativenn.check._cross import CrossCheck
from nativenn.check._report import Failure, Outcome, Report
from nativenn.check._run import check_backend, check_case
from nativenn.check._suite import BackendTests

__all__ = [
    "BackendTests",
    "Case",
    "CrossCheck",
    "Failure",
    "Mismatch",
    "Outcome",
    "Report",
    "check_backend",
    "check_case",
    "list_cases",
    "list_operations",
]
