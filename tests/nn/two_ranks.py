"""What each rank of `test_mpi` runs: ``python -m tests.nn.two_ranks BACKEND FOLDER``."""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np
import pytest

from nativenn import nn, optim
from tests.bounds import assert_within
from tests.nn.modules import Everything, both, everything, samples
from tests.nn.support import SAME_FORMULA, Gain, Noise, assert_same_state, classifier, labelled


class Counting:
    """A communicator that lists the methods used."""

    def __init__(self, comm):
        self.comm, self.used = comm, []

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
    assert resumed.fit(x, y, batch_size=8) == whole.fit(x, y, batch_size=8)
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


def main(backend, folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    assert comm.size == 2
    ranks_match_one_process(comm, backend)
    streams_may_differ_in_length(comm, backend)
    trouble_on_one_rank_stops_both(comm, backend)
    only_rank_0_prints_and_saves(comm, backend, Path(folder))
    modules_train_and_resume(comm, backend, Path(folder))
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
