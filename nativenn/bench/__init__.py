"""Timing backends side by side."""

from nativenn.bench._kernel import bench_kernel
from nativenn.bench._plot import plot
from nativenn.bench._results import Result, Results
from nativenn.bench._run import bench_backends
from nativenn.bench._timer import Timing, measure

__all__ = ["Result", "Results", "Timing", "bench_backends", "bench_kernel", "measure", "plot"]
