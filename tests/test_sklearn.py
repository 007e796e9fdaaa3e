"""The scikit-learn estimators."""

import subprocess
import sys

import numpy as np
import pytest

from nativenn import nn, optim
from tests.bounds import assert_exact, assert_within
from tests.nn.modules import Block
from tests.nn.support import SAME_FORMULA

pytest.importorskip("sklearn")

import joblib
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from nativenn.sklearn import Classifier, Regressor
from nativenn.sklearn._split import split

QUICK = {"epochs": 30, "lr": 0.02, "batch_size": 50, "random_state": 0}
X = np.random.default_rng(0).normal(size=(200, 4))
WORDS = np.where(X[:, 0] * X[:, 1] > 0, "same", "opposite")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [Classifier, Regressor])
@pytest.mark.slow
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(), on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []
    assert sum(r["status"] == "passed" for r in results) > 50


def test_a_search_over_a_pipeline_in_two_processes_is_dumped(tmp_path):
    pipeline = make_pipeline(StandardScaler(), Classifier(**QUICK))
    grid = {"classifier__layers": [(), (16,)]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(X * 1000, WORDS)
    assert search.best_params_ == {"classifier__layers": (16,)}
    assert search.best_score_ > 0.85
    joblib.dump(search, tmp_path / "search")
    twin = joblib.load(tmp_path / "search", mmap_mode="r")
    assert_exact(twin.predict_proba(X), search.predict_proba(X))


def test_frames_and_sparse_matrices_train_as_arrays_do():
    pandas = pytest.importorskip("pandas")
    frame, expected = pandas.DataFrame(X, columns=[*"abcd"]), Classifier(**QUICK).fit(X, WORDS)
    for x in (sparse.coo_matrix(X), sparse.csc_array(X), frame):
        model = Classifier(**QUICK).fit(x, pandas.Series(WORDS))
        assert_exact(model.predict_proba(x), expected.predict_proba(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[[*"dcba"]])


@pytest.mark.parametrize(
    "layers",
    [
        16,
        np.array([16, 8]),
        [nn.Linear(16), nn.Tanh()],
        nn.Sequential([nn.Linear(16), Block(16)]),
        Block(4),
    ],
    ids=["width", "widths", "layers", "container", "module"],
)
def test_every_kind_of_layers(layers):
    model = clone(Classifier(layers, **QUICK)).fit(X.astype("float32"), WORDS)
    assert model.score(X, WORDS) > 0.8
    assert (model.model_.dtype, model.model_.output_shape) == ("float32", (2,))


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"optimizer": "sgd", "momentum": 0.5}, optim.Sgd(0.02, momentum=0.5)),
        ({"optimizer": "rmsprop", "momentum": 0}, optim.RmsProp(0.02)),
        (
            {"optimizer": "adamw", "weight_decay": 0.3, "betas": (0.5, 0.9)},
            optim.AdamW(0.02, weight_decay=0.3, betas=(0.5, 0.9)),
        ),
    ],
)
def test_it_trains_as_a_trainer_with_those_settings_does(settings, optimizer):
    fitted = Regressor(3, **QUICK, **settings).fit(X, X[:, :2])
    seed = np.random.RandomState(0).randint(2**31)
    model = nn.Model([nn.Linear(3), nn.ReLU(), nn.Linear(2)], 4, dtype="float64", seed=seed)
    history = nn.Trainer(model, nn.MseLoss(), optimizer).fit(X, X[:, :2], epochs=30, batch_size=50)
    assert fitted.loss_curve_ == history["loss"]
    assert_exact(fitted.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "share"),
    [
        (None, None, 0.1),
        ("balanced", None, 0.5),
        ({"rare": 27}, None, 0.75),
        ({"rare": 3}, [3] + [1] * 9, 0.5),
    ],
)
def test_weights_move_the_probabilities(class_weight, sample_weight, share):
    x, y = np.zeros((10, 1)), ["rare"] + ["usual"] * 9
    model = Classifier((), class_weight=class_weight, lr=0.05, epochs=300, random_state=0)
    assert round(model.fit(x, y, sample_weight).predict_proba(x)[0, 0], 3) == share


def test_early_stopping_ends_after_its_patience():
    noise = np.random.default_rng(1).integers(2, size=len(X))
    model = Classifier(lr=0.02, early_stopping=True, patience=3, random_state=0).fit(
        X, noise, X[:, 0] ** 2
    )
    assert model.n_iter_ == np.argmin(model.validation_loss_curve_) + 1 + 3 < model.epochs


@pytest.mark.parametrize(
    "sizes", [(30, 30, 1), (60, 1), (2,) * 12, (1,) * 5, (2, 1), (1,)], ids=str
)
@pytest.mark.parametrize("share", [0.01, 0.99])
def test_early_stopping_learns_rare_classes_and_tiny_data_sets(sizes, share):
    y = np.repeat(np.arange(len(sizes)), sizes)
    x = np.eye(len(sizes))[y]
    settings = QUICK | {"early_stopping": True, "validation_fraction": share, "patience": 30}
    model = Classifier(**settings).fit(x, y)
    assert np.isfinite(model.validation_loss_curve_).all()
    assert_exact(model.predict(x), y)
    assert np.isfinite(Regressor(**settings).fit(x, y).validation_loss_curve_).all()


def test_the_held_out_samples_follow_the_classes_and_never_take_a_whole_one():
    labels = np.repeat(np.arange(4), (600, 390, 9, 1))
    training, held_out = split(np.arange(1000), labels, 0.1, np.random.RandomState(0))
    assert_exact(np.sort([*training, *held_out]), np.arange(1000))
    assert_exact(np.bincount(labels[held_out], minlength=4), [60, 39, 1, 0])
    training, _ = split(np.arange(1000), labels, 0.999, np.random.RandomState(0))
    assert_exact(np.sort(labels[training]), np.arange(4))


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_early_stopping_passes_over_samples_without_weight(kind):
    weights, y = np.arange(len(X)) % 50 == 0, X[:, 0] > 0
    weighted = kind(early_stopping=True, **QUICK).fit(X, y, weights)
    plain = kind(early_stopping=True, **QUICK).fit(X[weights], y[weights])
    assert_within(weighted.validation_loss_curve_, plain.validation_loss_curve_, SAME_FORMULA)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": "wide"}, "hidden widths"),
        ({"layers": (8, 0)}, "a width is 0"),
        ({"optimizer": "lbfgs"}, "'adam'"),
        ({"epochs": 0}, "epochs is 0"),
        ({"early_stopping": True, "validation_fraction": 10}, "between 0 and 1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Regressor(**settings).fit(X, X[:, 0])


def test_without_scikit_learn_it_says_what_to_install():
    code = "import sys, nativenn; sys.modules['sklearn'] = None; nativenn.sklearn"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'nativenn[sklearn]'" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "y", "first"), [(Classifier, WORDS, {"classes": WORDS}), (Regressor, X[:, :2], {})]
)
def test_partial_fits_are_the_epochs_of_one_fit(tmp_path, kind, y, first):
    settings = QUICK | {"epochs": 3}
    whole, stepwise = kind(**settings).fit(X, y), kind(**settings).partial_fit(X, y, **first)
    joblib.dump(stepwise, tmp_path / "estimator")
    stepwise = joblib.load(tmp_path / "estimator").partial_fit(X, y).partial_fit(X, y)
    assert stepwise.loss_curve_ == whole.loss_curve_
    assert_exact(stepwise.predict(X), whole.predict(X))
    assert whole.partial_fit(X[:1], y[:1]).n_iter_ == 4


def test_partial_fit_keeps_to_its_classes():
    with pytest.raises(ValueError, match="needs classes"):
        Classifier().partial_fit(X, WORDS)
    network = Classifier(class_weight={"b": 2}).partial_fit(X[:2], ["b", "b"], ["c", "b", "a"])
    assert network.predict_proba(X).shape == (200, 3)
    with pytest.raises(ValueError, match="label d, which is not in classes"):
        network.partial_fit(X[:1], ["d"])
    with pytest.raises(ValueError, match="before"):
        network.partial_fit(X[:1], ["a"], ["a", "b"])
    with pytest.raises(ValueError, match="one label for a sample"):
        network.partial_fit(X, X[:, :3] > 0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_several_labels_for_a_sample(form):
    y = (X[:, :3] > 0).astype(int)
    network = Classifier(**QUICK, early_stopping=True).fit(X, form(y))
    assert network.score(X, y) > 0.9
    assert_exact(network.predict_proba(X) > 0.5, network.predict(X))
    with pytest.raises(ValueError, match="only 0 and 1"):
        network.fit(X, 2 * y)
