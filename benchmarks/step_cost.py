"""The fixed cost of a training step, on a model so small that its kernels take no time.

Run ``python -m benchmarks.step_cost``. With ``--against FOLDER``, it alternates with the built copy
of nativenn in that folder, and prints the ratios too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 3
REPEATS = 15
BATCHES = 500
BATCH_SIZE = 8


def best_microseconds(run_batches):
    """Return the CPU time for each batch in the quickest of several runs."""
    times = []
    for _ in range(REPEATS):
        start = time.thread_time()
        run_batches()
        times.append(time.thread_time() - start)
    return min(times) / BATCHES * 1e6


def measure_trainer(loss, optimizer, x, y):
    from nativenn import nn

    model = nn.Model([nn.Linear(8), nn.ReLU(), nn.Linear(3)], 4)
    trainer = nn.Trainer(model, loss, optimizer)
    batch = x[:BATCH_SIZE], y[:BATCH_SIZE]

    def steps():
        for _ in range(BATCHES):
            trainer.step(*batch)

    name = f"{type(loss).__name__}, {type(optimizer).__name__}"
    return {
        f"step: {name}": best_microseconds(steps),
        f"fit: {name}": best_microseconds(lambda: trainer.fit(x, y, batch_size=BATCH_SIZE)),
    }


def measure():
    import numpy as np

    from nativenn import nn, optim

    rng = np.random.default_rng(0)
    x = rng.normal(size=(BATCHES * BATCH_SIZE, 4)).astype(np.float32)
    return {
        **measure_trainer(nn.CrossEntropyLoss(), optim.Adam(), x, rng.integers(3, size=len(x))),
        **measure_trainer(nn.MseLoss(), optim.Sgd(momentum=0.9), x, x[:, :3].copy()),
        **measure_trainer(nn.HuberLoss(), optim.RmsProp(), x, x[:, :3].copy()),
    }


def measure_in(folder):
    """Measure the nativenn of ``folder``, in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(folder), "NATIVENN_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--json"]
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.json:
        print(json.dumps(measure()))
        return
    folders = [Path(__file__).parents[1]]
    if args.against:
        folders.append(args.against)
    rounds = [[measure_in(folder) for folder in folders] for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        best = [min(times[name] for times in side) for side in zip(*rounds, strict=True)]
        line = f"{name:32}{best[0]:6.1f} us"
        if args.against:
            line += f"   against {best[1]:6.1f} us   ratio {best[0] / best[1]:.2f}"
        print(line)


if __name__ == "__main__":
    main()
