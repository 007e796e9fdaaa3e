"""The `torch` backend: its tensors, its contracts, and what it does about PyTorch's settings."""

import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import nativenn
from nativenn.bench import bench_backends
from nativenn.check import Case, CrossCheck, check_backend, check_case, list_operations
from nativenn.traits._kernel import TRAITS
from tests.bounds import assert_exact


@pytest.fixture
def be(torch):
    return nativenn.get_backend("torch")


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


# PyTorch picks its kernels by the processor. These are the ones that docs/torch.md vouches for.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}


@pytest.mark.slow
def test_it_has_every_trait_and_passes_the_checker(be):
    assert all(isinstance(be, trait) for trait in TRAITS)
    # A tensor that is made without naming its device would be one without values.
    done = python(
        "import torch, nativenn.cli; torch.set_default_device('meta');"
        "nativenn.cli.main('check torch --against numpy --quick --strict'.split())",
        OMP_NUM_THREADS="1",
        **AVX2,
    )
    assert f"torch: OK. Operations: {len(list_operations())} passed;" in done.stdout, done


def _layer(batch, size, **rest):
    return {"batch": batch, "channels": 1, "size": size, "filters": 1, "kernel": 1} | rest


FOUND = [
    Case("matmul", {"m": 1, "k": 4096, "n": 1}, values="constant"),
    Case("bias_grad", {"shape": (32768, 2, 7), "axis": 1}, values="constant"),
    Case("conv2d_backward_filter", _layer(1, (261, 400), kernel=2), values="constant"),
    Case("conv2d_nhwc_backward_filter", _layer(2, (8, 8), stride=2)),
    Case(
        "avg_pool2d",
        {"batch": 1, "channels": 1, "size": (56, 307), "kernel": (56, 307)},
        values="constant",
    ),
    Case("layer_norm", {"shape": (4, 9)}, values="offset"),
    Case("elementwise", {"function": "sqrt", "shape": (999,)}),
    Case("elementwise", {"function": "sigmoid_grad", "shape": (7, 8), "edges": True}),
    Case("elementwise", {"function": "sign", "shape": (99,)}, values="special"),
    Case("elementwise", {"function": "gelu", "shape": (999,)}, values="spread"),
]


@pytest.mark.parametrize("case", FOUND, ids=lambda case: case.operation)
def test_where_pytorch_departs_from_a_contract(be, case):
    assert check_case(be, case) <= 1


def test_tensors_are_pytorchs_own(be, torch):
    a = torch.arange(6.0).reshape(2, 3)
    y = be.matmul(a, a.T)
    assert type(y) is torch.Tensor
    assert y.tolist() == [[5, 14], [14, 50]]
    assert be.asarray(a) is a
    assert be.empty(a.shape, a.double().dtype).dtype == torch.float64
    with pytest.raises(TypeError, match="b is float64, but a is float32"):
        be.matmul(a, a.T.double())
    with pytest.raises(TypeError, match=r"convert it with backend.asarray"):
        be.relu(a.numpy())


def test_asarray_takes_what_an_operation_does_not(be, torch):
    for given in (torch.ones(3, requires_grad=True), torch.ones(3, dtype=torch.bfloat16)):
        with pytest.raises(TypeError, match=r"convert it with backend.asarray"):
            be.relu(given)
        assert_exact(be.to_numpy(be.relu(be.asarray(given))), np.ones(3))
    assert be.asarray(np.arange(3, dtype=">f4")[::-1]).tolist() == [2, 1, 0]


def test_too_large_a_tensor_is_a_memory_error(be):
    with pytest.raises(MemoryError, match="cannot allocate"):
        be.empty(2**58)


def test_the_programs_shortcuts_stay_out_of_its_calls(be, torch, rng, request):
    settings = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]
    for setting in settings:
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = "tf32"
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f, types, args=(), kwargs=None):
            if f in (torch.matmul, torch.convolution):
                seen.append([setting.fp32_precision for setting in settings])
            return f(*args, **kwargs or {})

    both, x = CrossCheck(be, "numpy"), be.asarray(rng.normal(size=(4, 4, 9, 9)), "float32")
    with Watch(), torch.autocast("cpu"):
        both.conv2d_forward(x, x)
        both.gemm(x[0], x[1], beta=1.0, out=x[2])
    assert seen == [["ieee", "ieee"]] * 2
    assert [setting.fp32_precision for setting in settings] == ["tf32", "tf32"]


def test_a_gpu_is_waited_for_and_checked_in_spawned_processes(be, torch, monkeypatch):
    """No GPU is needed, since no kernel runs."""
    waits = []
    for name, answer in {"is_available": True, "current_device": 0, "device_count": 1}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    gpu = pickle.loads(pickle.dumps(nativenn.get_backend("torch-cuda")))
    gpu.synchronize()
    assert (gpu.name, waits) == ("torch-cuda", [torch.device("cuda:0")])
    with pytest.raises(ValueError, match="the last is 'cuda:0'"):
        type(be)("cuda:1")
    # A chain asks its members for an empty tensor.
    monkeypatch.setattr(type(gpu), "_empty", lambda self, shape, dtype: torch.empty(shape))
    monkeypatch.setattr("multiprocessing.get_context", lambda how: sys.exit(how))
    for backend, against in (gpu, "numpy"), ("numpy", gpu), (nativenn.Chain("numpy", gpu), "numpy"):
        with pytest.raises(SystemExit, match="spawn"):
            check_backend(backend, against=against, ops="relu")


def test_a_device_that_is_not_there(be, torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="'cuda' needs a GPU, but PyTorch"):
        nativenn.get_backend("torch-cuda")
    with pytest.raises(ValueError, match="must be 'cpu', 'cuda' or 'cuda:N'"):
        type(be)("gpu")


def test_pytorch_is_imported_only_on_request_and_its_absence_is_explained():
    done = python(
        "import sys, nativenn, nativenn.check, nativenn.cli\n"
        "nativenn.cli.main(['info'])\n"
        "assert 'torch' not in sys.modules\n"
        "sys.modules['torch'] = None\n"
        "nativenn.get_backend('torch')"
    )
    assert "pip install 'nativenn[torch]'" in done.stderr.splitlines()[-1]


def test_bench_takes_it_by_name(torch):
    # A child that is forked after this inherits a team of OpenMP threads that no longer exist.
    torch.ones(2**20).exp()
    options = {"rounds": 1, "seconds": 0.001, "pause": 0}
    results = bench_backends(["native", "torch"], ops=["relu", "cross_entropy"], **options)
    assert results.ok
    assert all(result.timing for result in results.results)
