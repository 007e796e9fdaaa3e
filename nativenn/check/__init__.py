"""Finding out whether a backend is right, and where it is wrong."""

from nativenn.check._compare import Mismatch
from nativenn.check._cross import CrossCheck

__all__ = ["CrossCheck", "Mismatch"]
