"""The classifier and the regressor."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from nativenn import nn
from nativenn.sklearn._base import FEATURES, Array, NetworkEstimator, sample_weights


class Classifier(ClassifierMixin, NetworkEstimator):  # type: ignore[misc]
    """A network that is trained on cross-entropy, for labels of any type.

    ``layers`` is hidden widths, each with a ReLU, or layers, or a module; a linear layer to the
    classes follows. ``class_weight`` is a dict by label, or ``"balanced"``. ``optimizer`` is
    ``"adam"`` or ``"adamw"``, with ``betas``, or ``"sgd"`` or ``"rmsprop"``, with ``momentum``.
    ``early_stopping`` holds out ``validation_fraction`` of the samples, stops once their loss has
    not fallen for ``patience`` epochs, and keeps the best weights. ``dtype`` is by default the
    data's. After `fit`, ``model_`` is the `nn.Model`.
    """

    def __init__(
        self,
        layers: Any = (100,),
        *,
        class_weight: Any = None,
        optimizer: str = "adam",
        lr: Any = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        epochs: int = 200,
        batch_size: int = 200,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        patience: int = 10,
        random_state: Any = None,
        dtype: Any = None,
        backend: Any = "native",
        verbose: bool = False,
    ) -> None:
        # scikit-learn reads an estimator's settings off its own signature, so all are repeated.
        super().__init__(
            layers,
            optimizer=optimizer,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            betas=betas,
            epochs=epochs,
            batch_size=batch_size,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            patience=patience,
            random_state=random_state,
            dtype=dtype,
            backend=backend,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Classifier":
        """Train a new network on arrays, frames or sparse matrices."""
        x, y = validate_data(self, X, y, **FEATURES)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        weights = sample_weights("Classifier", sample_weight, len(y))
        if self.class_weight is not None:
            class_weights = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            # "balanced" gives an infinite weight to a class whose samples all weigh 0.
            factors = np.nan_to_num(class_weights, posinf=0)[labels]
            weights = sample_weights(
                "Classifier", factors * (1 if weights is None else weights), len(y)
            )
        self._train(x, labels, weights, nn.CrossEntropyLoss(), len(classes), labels)
        self.classes_ = classes
        return self

    def predict(self, X: Any) -> Array:
        """Return the likeliest label of each sample."""
        best = self._outputs(X).argmax(1)
        labels: Array = self.classes_[best]
        return labels

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithms of `predict_proba`."""
        logits = self._outputs(X)
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        return logits

    def predict_proba(self, X: Any) -> Array:
        """Return each sample's probabilities, in the order of ``classes_``."""
        probabilities: Array = np.exp(self.predict_log_proba(X))
        return probabilities


class Regressor(RegressorMixin, NetworkEstimator):  # type: ignore[misc]
    """A network that is trained on the mean squared error, for one target or several.

    It takes the settings of `Classifier`, but for ``class_weight``.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Regressor":
        """Train a new network on arrays, frames or sparse matrices."""
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **FEATURES)
        targets = np.asarray(y.toarray() if hasattr(y, "toarray") else y, np.float64)
        targets = targets.reshape(len(targets), -1)
        weights = sample_weights("Regressor", sample_weight, len(targets))
        one_stratum = np.zeros(len(targets), np.intp)
        self._train(x, targets, weights, nn.MseLoss(), targets.shape[1], one_stratum)
        self.n_outputs_ = targets.shape[1]
        return self

    def predict(self, X: Any) -> Array:
        """Return a vector for one target, and else a column for each."""
        outputs = self._outputs(X)
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs
