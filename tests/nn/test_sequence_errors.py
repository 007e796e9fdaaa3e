"""What embeddings, attention and recurrent layers refuse, and how they say so."""

import numpy as np
import pytest

from nativenn import nn, optim
from tests.nn.support import assert_same_state
from tests.nn.test_sequence_layers import Calling


@pytest.mark.parametrize("wrong", [5, -1, 2**40])
def test_an_id_out_of_range_is_named_and_changes_nothing(backend, wrong):
    model = nn.Model([nn.Embedding(5, 2), nn.BatchNorm()], nn.Input((), "int64"), backend=backend)
    before, trainer = model.state_dict(), nn.Trainer(model, nn.MseLoss(), optim.Sgd())
    for call in (model.predict, lambda x: trainer.step(x, np.zeros((2, 2)))):
        with pytest.raises(ValueError, match=rf"\(Embedding\): id {wrong} is out .* 0 to 4"):
            call([4, wrong])
    assert_same_state(model, before)


def test_ids_must_be_integers():
    with pytest.raises(TypeError, match=r'ids are float32.*nn.Input\(shape, "int64"\)'):
        nn.Model([nn.Embedding(5, 2)], 3)


@pytest.mark.parametrize("wrong", [4, -1])
def test_a_length_out_of_range_is_named(backend, wrong):
    model = nn.Model([nn.GRU(2)], {"x": (3, 1), "lengths": nn.Input((), "int8")}, backend=backend)
    with pytest.raises(ValueError, match=rf"\(GRU\): length {wrong} is out .* 0 to 3"):
        model.predict({"x": np.ones((2, 3, 1)), "lengths": [3, wrong]})


ATTEND, STATE = nn.MultiheadAttention(2), np.zeros((1, 2, 5))


@pytest.mark.parametrize(
    ("layer", "arguments", "error", "message"),
    [
        (ATTEND, {"key": np.ones((2, 4))}, ValueError, r"each must be \(2, S, features\)"),
        (ATTEND, {"key": np.ones((1, 3, 4))}, ValueError, r"key has shape \(1, 3, 4\)"),
        (ATTEND, {"value": np.ones((2, 5, 4))}, ValueError, "with one S"),
        (ATTEND, {"mask": np.ones(3)}, ValueError, r"must be \(L, S\)"),
        (ATTEND, {"mask": np.ones((4, 3, 3))}, ValueError, r"broadcast to \(2, 2, 3, 3\)"),
        (ATTEND, {"mask": np.ones((2, 2)), "key_mask": [[1] * 3] * 2}, ValueError, "mask has sh"),
        (ATTEND, {"mask": np.ones((3, 3), int)}, TypeError, "True to attend"),
        (ATTEND, {"key_mask": np.ones((2, 3))}, TypeError, 'nn.Input.shape, "bool"'),
        (ATTEND, {"key_mask": np.ones(3, bool)}, ValueError, r"must be \(N, S\)"),
        (ATTEND, {"attn_mask": None}, TypeError, r"is called as \(query, key=None, .*attn_mask"),
        (nn.LSTM(5), {"state": STATE}, TypeError, "state must be h and c"),
        (nn.GRU(5), {"state": (STATE, STATE)}, TypeError, "state must be h, not 2 tensors"),
        (nn.GRU(5), {"state": STATE[0]}, ValueError, r"which is \(1, 2, 5\)"),
        (nn.GRU(5), {"lengths": [1.0, 2.0]}, TypeError, "lengths are float32"),
        (nn.GRU(5), {"lengths": [[1], [2]]}, ValueError, r"must have \(2,\)"),
        (nn.GRU(5), {"return_state": "yes"}, TypeError, "True or False"),
    ],
)
def test_wrong_arguments(layer, arguments, error, message):
    with pytest.raises(error, match=message):
        nn.Model(Calling(layer, **arguments), {"x": (3, 4)})
