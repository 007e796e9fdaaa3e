"""What the classifier and the regressor share: settings, the network and the loop."""

import copy
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from nativenn import nn, optim
from nativenn._arguments import choice, describe, flag, integer, real
from nativenn.sklearn._split import split

Array = NDArray[Any]

FEATURES: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
"""How scikit-learn is to check samples."""

_OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.Sgd, "rmsprop": optim.RmsProp}


class NetworkEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        layers: Any = (100,),
        *,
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
        self.layers = layers
        self.optimizer = optimizer
        self.lr = lr
        self.weight_decay = weight_decay
        self.momentum = momentum
        self.betas = betas
        self.epochs = epochs
        self.batch_size = batch_size
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.random_state = random_state
        self.dtype = dtype
        self.backend = backend
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _train(
        self, x: Any, y: Array, weights: Array | None, loss: Any, outputs: int, strata: Array
    ) -> None:
        """Fit a new model. Early stopping holds out the same share of each of ``strata``."""
        op, rng = type(self).__name__, check_random_state(self.random_state)
        epochs = integer(op, "epochs", self.epochs, 1)
        model = self._new_model(x, outputs, rng)
        validation, patience = None, None
        if flag(op, "early_stopping", self.early_stopping):
            training, held_out = self._split(strata, weights, rng)
            validation = x[held_out], y[held_out], None if weights is None else weights[held_out]
            x, y, weights = x[training], y[training], None if weights is None else weights[training]
            patience = self.patience
        trainer = nn.Trainer(model, loss, self._optimizer())
        history = trainer.fit(
            x,
            y,
            epochs=epochs,
            batch_size=self.batch_size,
            validation=validation,
            progress=bool(self.verbose),
            sample_weight=weights,
            patience=patience,
        )
        self.model_ = model
        self.n_iter_ = trainer.epoch
        self.loss_curve_ = history["loss"]
        self.validation_loss_curve_ = history.get("val_loss")
        self._trainer: nn.Trainer | None = None

    def _train_one_epoch(
        self, x: Any, y: Array, weights: Array | None, loss: Any, outputs: int
    ) -> None:
        """Go on with the model and the optimizer of the last such call, or make what is missing."""
        op = type(self).__name__
        if flag(op, "early_stopping", self.early_stopping):
            raise ValueError(f"{op}: partial_fit holds no samples out; set early_stopping=False")
        is_first = not self.__sklearn_is_fitted__()
        if is_first:
            model = self._new_model(x, outputs, check_random_state(self.random_state))
            trainer, curve = None, []
        else:
            model, trainer, curve = self.model_, self._trainer, self.loss_curve_
            if model.output_shape != (outputs,):
                raise ValueError(
                    f"{op}: y has {outputs} columns, but had {model.output_shape[0]} before"
                )
        trainer = trainer or nn.Trainer(model, loss, self._optimizer())
        trainer.optimizer.lr = self.lr
        history = trainer.fit(
            x, y, batch_size=self.batch_size, progress=bool(self.verbose), sample_weight=weights
        )
        self.model_, self._trainer = model, trainer
        self.loss_curve_ = [*curve, history["loss"][-1]]
        self.n_iter_ = len(self.loss_curve_)
        self.validation_loss_curve_ = None

    def _new_model(self, x: Any, outputs: int, rng: np.random.RandomState) -> nn.Model:
        return nn.Model(
            self._layers(outputs),
            (x.shape[1],),
            backend=self.backend,
            dtype=x.dtype if self.dtype is None else self.dtype,
            seed=int(rng.randint(2**31)),
        )

    def _split(
        self, strata: Array, weights: Array | None, rng: np.random.RandomState
    ) -> tuple[Array, Array]:
        op = type(self).__name__
        share = real(op, "validation_fraction", self.validation_fraction)
        if not 0 < share < 1:
            raise ValueError(f"{op}: validation_fraction is {share}, but must lie between 0 and 1")
        # Samples without weight are left out, since either part might otherwise have no others.
        rows = np.arange(len(strata)) if weights is None else np.flatnonzero(weights)
        return split(rows, strata[rows], share, rng)

    def _layers(self, outputs: int) -> list[Any]:
        given = copy.deepcopy(self.layers)
        entries = list(given) if isinstance(given, (tuple, list, np.ndarray)) else [given]
        layers: list[Any] = []
        for entry in entries:
            if isinstance(entry, numbers.Integral):
                layers += [nn.Linear(integer(type(self).__name__, "a width", entry, 1)), nn.ReLU()]
            elif isinstance(entry, (nn.Layer, nn.Module, list, dict)):
                layers.append(entry)
            else:
                raise TypeError(
                    f"{type(self).__name__}: layers has {describe(entry)}, but takes hidden widths "
                    "such as (100, 50), layers or a module"
                )
        return [*layers, nn.Linear(outputs)]

    def _optimizer(self) -> optim.Optimizer:
        choice(type(self).__name__, "optimizer", self.optimizer, _OPTIMIZERS)
        settings: dict[str, Any] = {"weight_decay": self.weight_decay}
        if self.optimizer in ("adam", "adamw"):
            settings["betas"] = self.betas
        else:
            settings["momentum"] = self.momentum
        optimizer: optim.Optimizer = _OPTIMIZERS[self.optimizer](self.lr, **settings)
        return optimizer

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self)
        outputs: Array = self.model_.predict(validate_data(self, x, reset=False, **FEATURES))
        return outputs


def sample_weights(op: str, given: Any, count: int) -> Array | None:
    """Return one weight for each sample, if any are given."""
    if given is None:
        return None
    given = np.full(count, given) if isinstance(given, numbers.Real) else given
    weights: Array = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(
            f"{op}: sample_weight has shape {weights.shape}, but there are {count} samples"
        )
    if not weights.any():
        raise ValueError(f"{op}: every sample_weight is zero, so there is nothing to learn from")
    return weights
