"""Whether one call went right: bounds, guards and comparisons."""
