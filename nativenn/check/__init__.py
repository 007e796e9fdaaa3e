"""Finding out whether a backend, a kernel or a gradient is right, and where it is wrong."""

from nativenn.check._cases._case import Case, list_cases, list_operations
from nativenn.check._gradients.layers import check_gradients
from nativenn.check._judging.compare import Mismatch
from nativenn.check._judging.cross import CrossCheck
from nativenn.check._kernels.case import KernelCase
from nativenn.check._kernels.check import check_function, check_kernel
from nativenn.check._kernels.report import KernelReport
from nativenn.check._report import Failure, Outcome, Report
from nativenn.check._running.backend import check_backend, check_case
from nativenn.check._running.suite import BackendTests

__all__ = [
    "BackendTests",
    "Case",
    "CrossCheck",
    "Failure",
    "KernelCase",
    "KernelReport",
    "Mismatch",
    "Outcome",
    "Report",
    "check_backend",
    "check_case",
    "check_function",
    "check_gradients",
    "check_kernel",
    "list_cases",
    "list_operations",
]
