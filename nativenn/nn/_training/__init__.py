"""Losses, and the loop that lowers them."""
