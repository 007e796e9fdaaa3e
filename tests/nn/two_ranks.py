"""What each rank of `test_mpi` runs: ``python -m tests.nn.two_ranks BACKEND FOLDER``."""

import contextlib
import copy
import io
import itertools
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from nativenn import nn, optim
from tests.bounds import assert_rounded, assert_within
from tests.nn.modules import Everything, both, everything, samples
from tests.nn.support import SAME_FORMULA, Gain, Noise, assert_same_state, classifier, labelled
from tests.nn.tuning import padded, tuned


class Counting:
    """A communicator that lists the methods used, and the size of each all-reduce."""

    def __init__(self, comm):
        self.comm, self.used, self.sizes = comm, [], []

    def Allreduce(self, mine, total):
        self.sizes.append(mine.size)
        self.__getattr__("Allreduce")(mine, total)

    def __getattr__(self, name):
        self.used.append(name)
        return getattr(self.comm, name)


def plain(backend, comm=None, seed=0):
    layers = [nn.Linear(5), nn.Tanh(), nn.Linear(3)]
    model = nn.Model(layers, 4, backend=backend, dtype="float64", seed=seed)
    return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(0.05), comm=comm)


def ranks_match_one_process(comm, backend):
    # The last batch splits 2 + 1, and then 1 + 0.
    for count in (11, 9):
        x, y = labelled(count)
        counting = Counting(comm)
        alone, joined = plain(backend), plain(backend, counting, seed=comm.rank)
        counting.used.clear()
        options = {"epochs": 2, "batch_size": 4, "validation": (x, y)}
        assert_same_state(joined.fit(x, y, **options), alone.fit(x, y, **options), SAME_FORMULA)
        assert_same_state(joined.model, alone.model, SAME_FORMULA)
        assert counting.used == ["Allreduce"] * 6


class Limited:
    """A communicator that refuses large messages, as MPI 3 does from 2 GiB."""

    BYTES = 512

    def __init__(self, comm):
        self.comm = comm

    def __getattr__(self, name):
        def send(*args, **kwargs):
            for arg in args:
                size = arg.nbytes if isinstance(arg, np.ndarray) else len(pickle.dumps(arg))
                assert size <= self.BYTES, f"{name} of {size} bytes"
            return getattr(self.comm, name)(*args, **kwargs)

        return send


def tensors_larger_than_a_message_go_in_pieces(comm, backend):
    def trainer(comm, seed):
        model = nn.Model([nn.Linear(99), nn.Linear(3)], 4, backend=backend, dtype="f8", seed=seed)
        return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(0.1), comm=comm)

    x, y = labelled(9)
    with mock.patch("nativenn.nn._training.ranks._MAX_MESSAGE_BYTES", Limited.BYTES):
        alone, joined = trainer(None, 0), trainer(Limited(comm), comm.rank)
        assert_same_state(joined.model, alone.model)
        options = {"epochs": 2, "batch_size": 4, "validation": (x, y), "patience": 1}
        assert_same_state(joined.fit(x, y, **options), alone.fit(x, y, **options), SAME_FORMULA)
    assert_same_state(joined.model, alone.model, SAME_FORMULA)


def streams_may_differ_in_length(comm, backend):
    x, y = labelled(9)
    alone, joined = plain(backend), plain(backend, comm)
    mine = [[(x[:2], y[:2]), (x[5:], y[5:])], [(x[2:5], y[2:5])]][comm.rank]
    expected = alone.fit([(x[:5], y[:5]), (x[5:], y[5:])], epochs=2)
    assert_within(joined.fit(mine, epochs=2)["loss"], expected["loss"], SAME_FORMULA)
    assert_same_state(joined.model, alone.model, SAME_FORMULA)


def trouble_on_one_rank_stops_both(comm, backend):
    x, y = labelled(4)
    trainer = classifier(backend, comm=comm)
    with pytest.raises(nn.NonFiniteLoss):
        trainer.step(x * [1, np.nan][comm.rank], y)
    with pytest.raises(ValueError, match=["another rank failed", "out of range"][comm.rank]):
        trainer.step(x, y + 3 * comm.rank)
    assert_same_state(trainer.model, classifier(backend).model)
    model = nn.Model([nn.Linear(1 + comm.rank)], 4, backend=backend)
    with pytest.raises(ValueError, match="different models"):
        nn.Trainer(model, nn.MseLoss(), optim.Sgd(), comm=comm)


def only_rank_0_prints_and_saves(comm, backend, folder):
    x, y = labelled(15)
    whole = classifier(backend, comm=comm)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        whole.fit(x, y, batch_size=8, progress=True)
    assert bool(shown.getvalue()) == (comm.rank == 0)
    whole.save(folder / f"rank{comm.rank}")
    comm.Barrier()
    assert [file.name for file in folder.iterdir()] == ["rank0"]

    resumed = nn.Trainer.load(folder / "rank0", backend=backend, comm=comm, custom=[Gain, Noise])
    copied = copy.deepcopy(whole, {id(comm): comm})
    history = whole.fit(x, y, batch_size=8)
    assert resumed.fit(x, y, batch_size=8) == copied.fit(x, y, batch_size=8) == history
    assert_same_state(*comm.allgather(resumed.model.state_dict()))


def modules_train_and_resume(comm, backend, folder):
    (x, y), path = samples(9), folder / "module"
    alone, joined = everything(backend), everything(backend, comm=comm)
    for trainer in (alone, joined):
        trainer.model.freeze("blocks.0.body.norm", "blocks.1.body.norm")
    histories = [trainer.fit(x, y, epochs=2, batch_size=4) for trainer in (alone, joined)]
    assert_same_state(*histories, SAME_FORMULA)
    assert_same_state(joined.model, alone.model, SAME_FORMULA)

    whole = everything(backend, rate=0.3, comm=comm)
    whole.fit(x, y, batch_size=4)
    whole.save(path)
    comm.Barrier()
    resumed = nn.Trainer.load(path, backend=backend, comm=comm, loss=both, custom=[Everything])
    assert resumed.fit(x, y, batch_size=4) == whole.fit(x, y, batch_size=4)


def weights_and_accumulation_match_one_process(comm, backend):
    x, y, weights = padded(22)
    for scale in (1, 1e-30):
        counting = Counting(comm)
        alone, joined = tuned(backend), tuned(backend, comm=counting, accumulate=3)
        options = {"epochs": 2, "shuffle": False, "sample_weight": weights * scale}
        history = joined.fit(x, y, batch_size=4, **options)
        assert_same_state(history, alone.fit(x, y, batch_size=12, **options), SAME_FORMULA)
        assert_same_state(joined.model, alone.model, SAME_FORMULA)
        gradients = sum(p.size for p in joined.model.parameters().values())
        assert sum(size > gradients for size in counting.sizes) == joined.optimizer.steps == 4


def float32_holds_extreme_weights_and_gradients(comm, backend):
    for weight in (1e-60, 1e60, 1):
        model = nn.Model([nn.Linear(1, bias=False)], 1, backend=backend)
        model.load_state_dict({"0.weight": [[0]]})
        trainer = nn.Trainer(model, nn.L1Loss(), optim.Sgd(1), comm=comm, clip_norm=2)
        trainer.step([[2e38]] * 4, [1] * 4, sample_weight=[weight] * 4)
        assert_rounded(model.state_dict()["0.weight"], [[2]])


def a_gradient_that_is_not_finite_stops_both(comm, backend):
    x, y = labelled(4)
    x[0, 0] = [0, np.inf][comm.rank]
    for accumulate, clip_norm in itertools.product((1, 3), (None, 0.5)):
        trainer = tuned(backend, comm=comm, accumulate=accumulate)
        trainer.clip_norm = clip_norm
        with pytest.raises(nn.NonFiniteLoss, match="gradient"):
            trainer.fit([(x, y)])
        assert_same_state(trainer.model, tuned(backend).model)


def a_resume_is_exact_between_updates_and_with_patience(comm, backend, folder):
    (x, y, _), path = padded(22), folder / "patience"
    mine = x[comm.rank :: 2], y[comm.rank :: 2]

    def save(trainer):
        if trainer.epoch in (0, 2):
            trainer.save(path)
        comm.Barrier()

    def load():
        resumed = nn.Trainer.load(path, backend=backend, comm=comm)
        comm.Barrier()
        return resumed

    whole = tuned(backend, comm=comm, accumulate=3)
    whole.step(*mine)
    save(whole)
    # Rank 0's validation loss rises, and the other's falls.
    held_out = x[y == 1], y[y == 1] + 1 - comm.rank
    options = {"batch_size": 4, "patience": 3, "validation": held_out}
    between, history = load(), whole.fit(x, y, epochs=9, on_epoch=save, **options)
    assert whole.epoch < 9
    for resumed in (between, load()):
        assert resumed.fit(x, y, epochs=9 - resumed.epoch, **options)["loss"] == history["loss"]
        assert_same_state(resumed.model, whole.model)
    assert_same_state(*comm.allgather(whole.model.state_dict()))

    def saving():
        yield x, y
        if comm.rank == 0:
            with pytest.raises(ValueError, match="save in on_epoch"):
                whole.save(path)

    whole.fit(saving())


def buffers_stay_alike(comm, backend):
    class Centre(nn.Module):
        def __init__(self):
            self.mean, self.steps = nn.Buffer(2), nn.Buffer((), dtype="int64")
            self.table, self.out = nn.Buffer(2, [0.1, 0.7]), nn.Linear(1)

        def forward(self, x):
            if self.training:
                self.mean, self.steps = (self.mean + x.mean(0)) / 2, self.steps + 1
            return self.out(x * self.table)

    # The last batch has one sample, and so none for the second rank.
    x, found = np.random.default_rng(0).normal(size=(7, 2)), []
    for ranks in (comm, None):
        model = nn.Model(Centre(), 2, backend=backend, dtype="float64")
        nn.Trainer(model, nn.MseLoss(), optim.Sgd(), comm=ranks).fit(x, x[:, 0], batch_size=3)
        found.append(model.state_dict())
    assert_same_state(*comm.allgather(found[0]))
    assert found[0]["steps"] == 3
    assert found[0]["table"].tolist() == [0.1, 0.7]
    assert found[0]["mean"] == pytest.approx(found[1]["mean"])


def parts_of_a_loss_are_those_of_the_joined_batch(comm, backend):
    x = np.arange(7.0)[:, None]
    loss = nn.loss(lambda output: {"loss": (output**2).mean(), "mean": output.mean()})
    histories = []
    for ranks in (comm, None):
        model = nn.Model(nn.Linear(1), 1, backend=backend, dtype="float64")
        histories.append(nn.Trainer(model, loss, optim.Sgd(), comm=ranks).fit(x, batch_size=3))
    assert histories[0]["mean"] == pytest.approx(histories[1]["mean"])


def adapters_match_one_process(comm, backend):
    (x, y), found = labelled(11), []
    for ranks in (comm, None):
        model = nn.lora(plain(backend, seed=comm.rank if ranks else 0).model, rank=2)
        trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(0.05), comm=ranks)
        trainer.fit(x, y, batch_size=4)
        found.append(model.state_dict())
    assert found[0]["0.lora_B"].any()
    assert_same_state(*found, SAME_FORMULA)


def main(backend, folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    assert comm.size == 2
    ranks_match_one_process(comm, backend)
    tensors_larger_than_a_message_go_in_pieces(comm, backend)
    streams_may_differ_in_length(comm, backend)
    trouble_on_one_rank_stops_both(comm, backend)
    only_rank_0_prints_and_saves(comm, backend, Path(folder))
    modules_train_and_resume(comm, backend, Path(folder))
    weights_and_accumulation_match_one_process(comm, backend)
    float32_holds_extreme_weights_and_gradients(comm, backend)
    a_gradient_that_is_not_finite_stops_both(comm, backend)
    a_resume_is_exact_between_updates_and_with_patience(comm, backend, Path(folder))
    buffers_stay_alike(comm, backend)
    parts_of_a_loss_are_those_of_the_joined_batch(comm, backend)
    adapters_match_one_process(comm, backend)
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
