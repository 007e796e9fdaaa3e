"""The classifier and the regressor."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from nativenn import nn
from nativenn.sklearn._base import FEATURES, Array, NetworkEstimator, sample_weights


class Classifier(ClassifierMixin, NetworkEstimator):  # type: ignore[misc]
    """A network that is trained on cross-entropy, for one label of any type or several of 0 and 1.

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Classifier":
        """Train a new network on arrays, frames or sparse matrices."""
        x, y = self._checked(X, y, reset=True)
        multilabel = y.ndim == 2
        classes = np.arange(y.shape[1]) if multilabel else np.unique(y)
        targets, weights, loss = self._objective(y, classes, sample_weight)
        strata = np.zeros(len(y), np.intp) if multilabel else targets
        self._train(x, targets, weights, loss, len(classes), strata)
        self.classes_, self._multilabel = classes, multilabel
        return self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> "Classifier":
        """Train for one more epoch on these samples. The first call needs all ``classes``."""
        is_first = not self.__sklearn_is_fitted__()
        x, y = self._checked(X, y, reset=is_first)
        multilabel = y.ndim == 2
        if isinstance(self.class_weight, str):
            raise ValueError(
                "Classifier: partial_fit sees only some samples; make class_weight a dict"
            )
        if not is_first and multilabel != self._multilabel:
            raise ValueError("Classifier: y must keep to one label for a sample, or to several")
        if multilabel:
            classes = np.arange(y.shape[1])
        elif classes is not None:
            classes = np.unique(classes)
            if not (is_first or np.array_equal(classes, self.classes_)):
                raise ValueError(
                    f"Classifier: classes is {classes}, but was {self.classes_} before"
                )
        elif is_first:
            raise ValueError(
                "Classifier: the first call of partial_fit needs classes, with every label"
            )
        else:
            classes = self.classes_
        self._train_one_epoch(x, *self._objective(y, classes, sample_weight), len(classes))
        self.classes_, self._multilabel = classes, multilabel
        return self

    def _checked(self, X: Any, y: Any, reset: bool) -> tuple[Any, Array]:
        """Return the samples, and a vector of labels or else a column of 0 and 1 for each label."""
        x, y = validate_data(self, X, y, reset=reset, multi_output=True, **FEATURES)
        y = y.toarray() if hasattr(y, "toarray") else y
        if y.ndim == 1 or y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
        elif not np.isin(y, (0, 1)).all():
            raise ValueError("Classifier: a y with several columns may hold only 0 and 1")
        return x, y

    def _objective(
        self, y: Array, classes: Array, sample_weight: Any
    ) -> tuple[Array, Array | None, Any]:
        """Return the network's targets, the samples' weights and the loss."""
        weights = sample_weights("Classifier", sample_weight, len(y))
        if y.ndim == 2:
            if self.class_weight is not None:
                raise ValueError("Classifier: class_weight needs one label for each sample")
            return y.astype(np.float64), weights, nn.BCEWithLogitsLoss()
        unknown = y[~np.isin(y, classes)]
        if len(unknown):
            raise ValueError(f"Classifier: y has the label {unknown[0]}, which is not in classes")
        labels = np.searchsorted(classes, y)
        if self.class_weight is not None:
            class_weights = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            # "balanced" gives an infinite weight to a class whose samples all weigh 0.
            factors = np.nan_to_num(class_weights, posinf=0)[labels]
            weights = sample_weights(
                "Classifier", factors * (1 if weights is None else weights), len(y)
            )
        return labels, weights, nn.CrossEntropyLoss()

    def predict(self, X: Any) -> Array:
        """Return the likeliest label of each sample, or with several a 0 or a 1 for each label."""
        logits = self._outputs(X)
        if self._multilabel:
            return (logits > 0).astype(np.int64)
        labels: Array = self.classes_[logits.argmax(1)]
        return labels

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithms of `predict_proba`."""
        logits = self._outputs(X)
        if self._multilabel:
            logs: Array = -np.logaddexp(0, -logits)
            return logs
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
        x, targets, weights = self._checked(X, y, sample_weight, reset=True)
        one_stratum = np.zeros(len(targets), np.intp)
        self._train(x, targets, weights, nn.MseLoss(), targets.shape[1], one_stratum)
        self.n_outputs_ = targets.shape[1]
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "Regressor":
        """Train for one more epoch on these samples."""
        is_first = not self.__sklearn_is_fitted__()
        x, targets, weights = self._checked(X, y, sample_weight, reset=is_first)
        self._train_one_epoch(x, targets, weights, nn.MseLoss(), targets.shape[1])
        self.n_outputs_ = targets.shape[1]
        return self

    def _checked(
        self, X: Any, y: Any, sample_weight: Any, reset: bool
    ) -> tuple[Any, Array, Array | None]:
        """Return the samples, a column for each target, and the samples' weights."""
        x, y = validate_data(self, X, y, reset=reset, multi_output=True, y_numeric=True, **FEATURES)
        targets = np.asarray(y.toarray() if hasattr(y, "toarray") else y, np.float64)
        targets = targets.reshape(len(targets), -1)
        return x, targets, sample_weights("Regressor", sample_weight, len(targets))

    def predict(self, X: Any) -> Array:
        """Return a vector for one target, and else a column for each."""
        outputs = self._outputs(X)
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs
