"""The former names of `reader`."""

from nativenn.nn._checkpoint.reader import TensorFile as Container
from nativenn.nn._checkpoint.reader import opened

__all__ = ["Container", "opened"]
