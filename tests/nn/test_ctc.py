"""`CTCLoss`, beside PyTorch's."""

import pickle

import numpy as np
import pytest

from nativenn import get_backend, nn, optim
from tests.bounds import assert_within
from tests.nn.support import SAME_FORMULA

LOGITS = np.random.default_rng(0).normal(0, 2, (4, 7, 5))
LABELS = np.array([[1, 1, 2], [3, -1, -1], [-1, -1, -1], [3, 2, 3]])


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [(None, {}), ([4, 1, 3, 7], {"blank": 4}), ([3, 7, 0, 2], {"zero_infinity": True})],
)
def test_values_and_gradients(backend, lengths, options):
    torch = pytest.importorskip("torch")
    logits, target = LOGITS.copy(), LABELS
    if lengths is not None:
        target = {"labels": LABELS, "input_lengths": np.array(lengths)}
        logits[np.arange(7) >= np.c_[lengths]] = np.nan
    value, grad = nn.CTCLoss(**options)(get_backend(backend), logits, target)
    given = torch.tensor(LOGITS, requires_grad=True)
    sizes = lengths or [7] * 4, (LABELS >= 0).sum(1).tolist()
    logs = given.log_softmax(2).transpose(0, 1)
    wanted = torch.nn.CTCLoss(**options)(logs, torch.tensor(LABELS.clip(0)), *sizes)
    wanted.backward()
    assert_within(value, wanted.item(), SAME_FORMULA)
    assert_within(grad, given.grad.numpy(), SAME_FORMULA)


def test_padding_and_bad_targets():
    def value(target, logits=LOGITS):
        return nn.CTCLoss()(get_backend("numpy"), logits, target)[0]

    assert value(np.pad(LABELS, ((0, 0), (1, 0)))) == pytest.approx(value(LABELS), SAME_FORMULA)
    assert value(LABELS, LOGITS[:, :3]) == np.inf
    for target, message in [
        (LABELS + 2, "5"),
        (LABELS[:, 0], r"must have \(4, S\)"),
        (LABELS * 1.0, "must be integers"),
        ({"labels": LABELS, "input_lengths": np.full(4, 8)}, "7 frames"),
        ({"labels": LABELS, "lengths": np.full(4, 7)}, "'input_lengths'"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            value(target)


def test_it_trains_on_any_lengths_and_resumes(tmp_path):
    traces = []

    class Counted(nn.Linear):
        def forward(self, x, note=traces.append):
            note(None)
            return super().forward(x)

    loss = pickle.loads(pickle.dumps(nn.CTCLoss(blank=4)))
    trainer = nn.Trainer(nn.Model([Counted(5)], (7, 5)), loss, optim.Adam(0.1))
    x, labels, counts = np.tile(LOGITS, (1, 3, 1)), np.tile(LABELS, 2), []
    for frames, count in (8, 2), (9, 3), (12, 4), (15, 5), (20, 6):
        trainer.step(x[:, :frames], labels[:, :count])
        counts.append(len(traces))
    assert counts[-1] == counts[1]
    losses = trainer.fit(LOGITS, LABELS, epochs=30)["loss"]
    assert losses[-1] < losses[0] / 2
    trainer.save(tmp_path / "run")
    resumed = nn.Trainer.load(tmp_path / "run", custom=[Counted])
    assert resumed.evaluate(LOGITS, LABELS) == trainer.evaluate(LOGITS, LABELS)
