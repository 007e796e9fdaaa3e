"""Checking gradients by finite differences."""
