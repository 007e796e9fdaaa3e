"""``check`` and ``bench`` on a model's own calls, or on sizes of one's own."""

import json
from pathlib import Path

import numpy as np
import pytest

from nativenn import Unsupported, models, nn, traits

HERE = "tests.cli.test_model_commands"
FAST = "--rounds 1 --seconds 0.001 --pause 0"
CONVERTED = Path(__file__).parents[1] / "onnx" / "converted.safetensors"


class Plain(traits.Gemm):
    def _gemm(self, out, a, b, trans_a, trans_b, alpha, beta):
        a, b = (t.swapaxes(-1, -2) if flip else t for t, flip in ((a, trans_a), (b, trans_b)))
        out[...] = alpha * (a @ b) + (beta * out if beta else 0)


class WrongAt200(Plain):
    """No case of the checker has this depth, but the model does."""

    def _gemm(self, out, a, b, trans_a, trans_b, alpha, beta):
        super()._gemm(out, a, b, trans_a, trans_b, alpha, beta)
        out += a.shape[-1] == 200


class Untransposed(Plain):
    def _gemm(self, out, a, b, trans_a, *rest):
        if trans_a:
            raise Unsupported("not transposed")
        super()._gemm(out, a, b, trans_a, *rest)


class Raises(Plain):
    def _gemm(self, *arguments):
        raise IndexError("oops")


@pytest.fixture
def cnn(folder):
    models.small_cnn().save("cnn.safetensors")


def operations(done):
    return json.loads(done.out)["operations"]


def test_check_runs_both_modes_of_a_checkpoint(cli, cnn):
    done = cli("check --model cnn.safetensors")
    assert done.status == 0, done.out
    assert "prediction on (1, 1, 28, 28); training on (4, 1, 28, 28)" in done.out
    found = operations(cli("check numpy --model cnn.safetensors --shape 3x1x28x28 --json"))
    assert found["conv2d_backward_filter"]["oracles"] == {"native": 2}


def test_check_finds_a_fault_on_the_models_own_shape(cli, cnn):
    assert cli(f"check {HERE}:Plain --model cnn.safetensors").status == 0
    done = cli(f"check {HERE}:WrongAt200 --model cnn.safetensors")
    assert done.status == 1
    assert "wrong values, in 2 cases" in done.out
    assert "a=float32(1, 200), b=float32(10, 200)" in done.out
    assert "Not checked: " in done.out


def test_check_goes_on_after_a_skip_or_an_exception(cli, cnn):
    assert cli(f"check {HERE}:Untransposed --model cnn.safetensors").status == 0
    done = cli(f"check {HERE}:Untransposed --model cnn.safetensors --strict")
    assert (done.status, "skipped a case" in done.out) == (1, True)
    done = cli(f"check {HERE}:Raises --model cnn.safetensors")
    assert (done.status, "IndexError: oops" in done.out) == (1, True)


def test_an_onnx_file_and_a_converted_one(cli):
    pytest.importorskip("onnx")
    from nativenn import onnx

    onnx.export(models.gpt(20, width=8, depth=1, heads=2, length=6), "gpt.onnx")
    np.save("ids.npy", np.arange(12).reshape(2, 6))
    done = cli("check --model gpt.onnx --input ids.npy")
    assert (done.status, "prediction on (2, 6)" in done.out) == (0, True), done.out + done.err
    assert "layer_norm" in cli(f"bench --model gpt.onnx {FAST}").out
    assert cli(f"check --model {CONVERTED}").status == 0


def test_bench_shows_who_wins_each_kernel(cli, cnn):
    done = cli(f"bench --model cnn.safetensors --backends native,{HERE}:Plain {FAST}")
    assert done.status == 0, done.err
    totals = done.out.partition("ms in a pass")[2].splitlines()
    assert totals[0].split() == ["native", "Plain", "fastest"]
    assert sum(", by " in line for line in totals) == 1
    assert "skipped: no Conv2d trait" in done.out


def test_bench_counts_the_calls_and_arithmetic_of_training(cli, folder):
    nn.Model([nn.Linear(7), nn.Linear(7), nn.Linear(7)], (7,)).save("m.safetensors")
    command = f"bench --model m.safetensors --shape 5,7 --training --op linear --json {FAST}"
    rows = json.loads(cli(command).out)["results"]
    found = [(row["backend"], row["calls"], row["amount"]) for row in rows]
    assert found == [("native", 3, 2 * 5 * 7 * 7), ("numpy", 3, 2 * 5 * 7 * 7)]


def test_bench_does_not_time_a_wrong_kernel(cli, cnn):
    done = cli(f"bench --model cnn.safetensors --backends {HERE}:WrongAt200 {FAST}")
    assert (done.status, "FAILED its check, so not timed" in done.out) == (1, True)


def test_bench_times_sizes_of_ones_own(cli):
    sizes = "batch=1,channels=2,size=(5,6),filters=3,kernel=3,padding=same,dtype=float64"
    done = cli(f"bench --op conv2d_forward --case {sizes} --json {FAST}")
    row = json.loads(done.out)["results"][0]
    assert (row["case"][:7], row["amount"]) == ("float64", 2 * 2 * 30 * 3 * 9)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench --case m=1", "needs --op"),
        ("bench --op matmul --case m=1,k=2", "missing values for 'n'"),
        ("bench --op matmul --case 64x64", "cannot read '64x64'"),
        ("bench --op matmul --case m=1,k=2,n=many", "many"),
        ("bench --op matmul --case m=1,k=2,n=-3", "-3"),
        ("bench --training", "--training needs --model"),
        ("check --shape 1,2", "--shape needs --model"),
        ("check --model gone.safetensors", "gone.safetensors"),
        ("check --model cnn.safetensors --quick", "a model has only calls"),
        ("check --model cnn.safetensors --shape big", "must be like 8,3,224,224"),
        ("check --model cnn.safetensors --shape 1,3,28,28", "built for (1, 28, 28)"),
        ("check --model cnn.safetensors --shape 2,3", "shape (3,)"),
        ("check --model cnn.safetensors --input cnn.safetensors", "no .npy or .npz"),
        ("check --model cnn.safetensors --input tiny.npz", "takes one"),
    ],
)
def test_bad_options_get_one_line(cli, cnn, command, message):
    done = cli(command)
    assert (done.status, done.err.count("\n")) == (2, 1), done.err
    assert message in done.err
