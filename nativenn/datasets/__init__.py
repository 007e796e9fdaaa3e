"""Labelled images, from class folders, IDX files or an ``.npz``, and a sample of Fashion-MNIST."""

from nativenn.datasets._dataset import Dataset, load, load_sample
from nativenn.datasets._idx import read_idx
from nativenn.datasets._scaled import ScaledImages

__all__ = ["Dataset", "ScaledImages", "load", "load_sample", "read_idx"]
