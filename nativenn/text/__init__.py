"""Sentence vectors and generated text from published models. It needs the extra ``text``."""

from nativenn.text._embedder import Embedder
from nativenn.text._generator import Generator

__all__ = ["Embedder", "Generator"]
