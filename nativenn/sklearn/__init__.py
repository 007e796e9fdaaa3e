"""Networks as scikit-learn estimators."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"nativenn.sklearn needs the 'sklearn' extra: pip install 'nativenn[sklearn]' ({error})",
        name=error.name,
    ) from error

from nativenn.sklearn._estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
