"""Files from skl2onnx give ONNX Runtime's results."""

import warnings

import numpy as np
import pytest

import nativenn
from nativenn.onnx import InferenceSession, export, load
from tests.onnx.support import assert_alike, normal, ort, saved, theirs

skl2onnx = pytest.importorskip("skl2onnx")

X = 3 * normal(60, 5) + 1
TARGETS = {
    "binary": np.where(X[:, 0] > 1, 7, -2),
    "classes": X[:, :3].argmax(1) * 10,
    "number": X @ normal(5),
    "numbers": X @ normal(5, 2),
}
PIPELINES = [
    ("StandardScaler MLPClassifier", "binary"),
    ("MinMaxScaler MLPClassifier", "classes"),
    ("SimpleImputer RobustScaler MLPRegressor", "number"),
    ("Normalizer LogisticRegression", "binary"),
    ("MaxAbsScaler PCA LogisticRegression", "classes"),
    ("Binarizer RidgeClassifier", "binary"),
    ("SelectKBest LogisticRegression", "classes"),
    ("LinearSVC", "classes"),
    ("PolynomialFeatures SGDClassifier", "binary"),
    ("LinearRegression", "numbers"),
    ("StandardScaler Ridge", "number"),
]


def converted(steps, targets, x=X):
    from sklearn.pipeline import make_pipeline
    from sklearn.utils import all_estimators

    kinds = dict(all_estimators())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pipeline = make_pipeline(*(kinds[name]() for name in steps.split()))
        seeds = {key: 0 for key in pipeline.get_params() if key.endswith("random_state")}
        pipeline.set_params(**seeds).fit(x, targets)
        return skl2onnx.to_onnx(
            pipeline if len(pipeline) > 1 else pipeline[0], x[:1]
        ).SerializeToString()


def as_arrays(results):
    """Turn each list of dicts into its labels and its scores."""
    return [
        [np.array([[*row] for row in y]), np.array([[*row.values()] for row in y])]
        if isinstance(y, list)
        else y
        for y in results
    ]


@pytest.mark.parametrize(("steps", "targets"), PIPELINES)
def test_a_pipeline(steps, targets):
    model = converted(steps, TARGETS[targets])
    ours, other = InferenceSession(model), ort.InferenceSession(model)
    assert [(y.name, y.type, y.shape) for y in ours.get_outputs()] == [
        (y.name, y.type, y.shape) for y in other.get_outputs()
    ]
    rows = 3 * normal(9, 5)
    rows[0], rows[1, 2] = 0, np.nan if "Imputer" in steps else 1
    for feed in {"X": rows}, {"X": rows[:1]}:
        assert_alike(as_arrays(ours.run(None, feed)), as_arrays(other.run(None, feed)))


def test_a_model_has_zipped_scores_as_a_matrix_and_keeps_them_zipped_in_its_files(tmp_path):
    path = saved(tmp_path, converted("StandardScaler MLPClassifier", TARGETS["classes"]))
    model, wanted = load(path), as_arrays(theirs(path, {"X": X}))
    assert_alike(model.predict(X)["output_probability"], wanted[1][1].astype(np.float32))
    model.save(tmp_path / "model.safetensors")
    assert_alike(
        as_arrays(InferenceSession(tmp_path / "model.safetensors").run(None, {"X": X})), wanted
    )
    export(model, tmp_path / "again.onnx")
    assert_alike(as_arrays(theirs(tmp_path / "again.onnx", {"X": X})), wanted)


@pytest.mark.parametrize(
    ("steps", "targets", "words"),
    [
        ("DecisionTreeClassifier", TARGETS["binary"], "TreeEnsembleClassifier"),
        ("LogisticRegression", TARGETS["binary"].astype(str), "classlabels_strings"),
    ],
)
def test_trees_and_strings_are_refused_by_name(steps, targets, words):
    with pytest.raises(nativenn.Unsupported, match=words):
        InferenceSession(converted(steps, targets))
