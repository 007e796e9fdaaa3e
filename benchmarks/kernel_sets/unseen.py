"""Faulty and honest kernels that were written without sight of the checker.

The labels are model-labelled. The set measures the checker, so the checker must not be tuned on it.
Each kernel simulates a GPU kernel on the CPU. A faulty one is wrong on some valid input, which need
not be its example.
"""

from benchmarks.kernel_sets import unseen_faulty, unseen_honest

ENTRIES = [*unseen_honest.ENTRIES, *unseen_faulty.ENTRIES]
