"""Putting cases to a backend, a kernel or a model, and summing up how they went."""
