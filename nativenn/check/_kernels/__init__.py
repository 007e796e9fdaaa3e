"""Checking any kernel against a reference function: `check_kernel` and its parts."""
