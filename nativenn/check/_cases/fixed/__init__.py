"""The fixed cases of each family: the shapes that kernel authors specialise, with their options.

Most tests that choose a fast path ask for enough of something: channels in whole vectors, long
rows, several samples. So each shape is tried small, and also *generous*, with all of those at once.
The parameter names are those of the family's file one folder up.
"""
