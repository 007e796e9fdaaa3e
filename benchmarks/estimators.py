"""The scikit-learn estimators beside `MLPClassifier` and `MLPRegressor`, doing equal work."""

import warnings
from functools import partial

import numpy as np
from sklearn import datasets as tables
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.preprocessing import scale

from benchmarks.race import Workload
from benchmarks.report import Figure
from nativenn import datasets
from nativenn.sklearn import Classifier, Regressor

PEER = "scikit-learn"
# Accuracy or R^2 on held-out rows. Other first weights move either by about this much.
SAME_SCORE = 0.02
SEEDS = 3


def fitting(name, kinds, x, y, widths, batch_size, epochs):
    ours, theirs = kinds
    cut = len(x) * 4 // 5
    # Without its penalty or its test of convergence, scikit-learn does just the same work.
    same = {"alpha": 0, "tol": 0, "n_iter_no_change": epochs, "batch_size": batch_size}
    sides = (
        partial(ours, widths, batch_size=batch_size, epochs=epochs),
        partial(theirs, hidden_layer_sizes=widths, max_iter=epochs, **same),
    )

    def fit(side, seed=0):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return side(random_state=seed).fit(x[:cut], y[:cut])

    def verify():
        scores = [
            np.mean([fit(side, seed).score(x[cut:], y[cut:]) for seed in range(SEEDS)])
            for side in sides
        ]
        workload.name += ", scores {:.3f} and {:.3f}".format(*scores)
        if scores[0] < scores[1] - SAME_SCORE:
            raise AssertionError(workload.name)

    name = f"{name}, {x.dtype}, {'-'.join(map(str, widths))} at batch {batch_size}"
    workload = Workload(name, partial(fit, sides[0]), {PEER: partial(fit, sides[1])}, verify=verify)
    return workload


def workloads():
    classifiers, regressors = (Classifier, MLPClassifier), (Regressor, MLPRegressor)
    x, y = tables.load_digits(return_X_y=True)
    yield fitting("digits", classifiers, x / 16, y, (100,), 200, 100)
    x, y = tables.make_classification(20_000, 40, n_informative=20, n_classes=4, random_state=0)
    for dtype in ("float64", "float32"):
        yield fitting("table", classifiers, scale(x).astype(dtype), y, (128, 64), 64, 5)
    x, y, _, _ = datasets.load_sample()
    yield fitting("Fashion", classifiers, x[:].reshape(len(x), -1), y, (256, 128), 64, 10)
    x, y = tables.make_friedman1(20_000, 20, noise=1, random_state=0)
    yield fitting("Friedman", regressors, scale(x), scale(y), (100,), 200, 20)
    yield fitting("Friedman", regressors, scale(x).astype("float32"), scale(y), (128, 64), 64, 5)


def targets(title, rows):
    return [Figure(f"{row.name}, against {PEER}", row.ratio(), least=3) for row in rows]
