"""`nativenn.onnx` in place of the module `onnxruntime`. Most tests make the same calls on both."""

import json
import pickle
import subprocess
import sys
from importlib.util import find_spec
from queue import Queue

import numpy as np
import pytest

import nativenn
from nativenn import nn
from nativenn import onnx as ours
from nativenn.backends.native import NativeBackend
from nativenn.backends.native.runtime._engine import THREADED
from tests.bounds import assert_exact, assert_within
from tests.onnx.support import OF_LARGEST, assert_alike, from_text, normal, onnx, ort, saved, theirs

CPU = "CPUExecutionProvider"
PAIR = from_text("(float[N, 2] x) => (float[N, 2] y, int64[2] n) { y = Neg(x) n = Shape(x) }")


@pytest.fixture(params=[ours, ort], ids=["nativenn", "onnxruntime"])
def runtime(request):
    return request.param


def errors(runtime):
    return runtime.capi.onnxruntime_pybind11_state


def described(arguments):
    return [(value.name, value.type, value.shape) for value in arguments]


def test_providers(runtime):
    assert runtime.get_device() == "CPU"
    assert CPU in set(runtime.get_available_providers()) & set(runtime.get_all_providers())
    assert runtime.__version__ == runtime.get_version_string()
    assert tuple(map(int, runtime.__version__.split(".")[:2])) >= (1, 17)
    for given in (
        {"providers": None, "provider_options": None},
        {"providers": [CPU], "provider_options": [{}], "disabled_optimizers": []},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
    ):
        session = runtime.InferenceSession(PAIR, **given)
        session.disable_fallback()
        session.set_providers([CPU])
        assert session.get_providers() == session._providers == [CPU]
        assert session.get_provider_options() == session._provider_options == {CPU: {}}
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not"):
        session = runtime.InferenceSession(PAIR, providers=["CUDAExecutionProvider", CPU])
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations(name):
    for key, value in getattr(ort, name).__members__.items():
        assert getattr(ours, name)[key] == int(value)


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults_and_refuse_a_misspelling(name):
    options, expected = getattr(ours, name)(), getattr(ort, name)()
    settings = [key for key in dir(options) if not callable(getattr(options, key))]
    for key in (key for key in settings if not key.startswith("_")):
        value = getattr(expected, key)
        assert getattr(options, key) == getattr(value, "value", value), key
    with pytest.raises(AttributeError, match="no option 'intra_op_threads'"):
        options.intra_op_threads = 1


def test_session_options(runtime):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 3)
    session = runtime.InferenceSession(PAIR, options)
    kept = session.get_session_options()
    assert kept.intra_op_num_threads == 1
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        kept.get_session_config_entry("absent")
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 2]
    assert_exact(session.run(["y"], {"x": normal(3, 2)})[0], -normal(3, 2))
    with pytest.raises(errors(runtime).InvalidArgument):
        session.run(None, {"x": normal(4, 2)})


@pytest.mark.parametrize("option", [{"enable_profiling": True}, {"optimized_model_filepath": "o"}])
def test_an_option_that_asks_for_a_file_is_not_ignored_in_silence(option):
    options, ((name, value),) = ours.SessionOptions(), option.items()
    setattr(options, name, value)
    with pytest.warns(UserWarning, match=f"{name} is set, but no file is written"):
        ours.InferenceSession(PAIR, options)


@pytest.mark.skipif(not THREADED, reason="built without threads")
def test_the_thread_count_belongs_to_one_session(runtime):
    seen = []

    class Watched(NativeBackend):
        def _gemm(self, *arguments):
            seen.append(int(self.info()["threads"]))
            super()._gemm(*arguments)

    data = from_text("(float[N, N] x) => (float[N, N] y) { y = MatMul(x, x) }")
    shared, before = Watched(), nativenn.get_num_threads()
    options, sessions = runtime.SessionOptions(), []
    for count in (before + 1, 1, 0):
        options.intra_op_num_threads = count
        sessions.append(ours.InferenceSession(data, options, backend=shared))
    for session in sessions * 2:
        session.run(None, {"x": normal(3, 3)})
        assert nativenn.get_num_threads() == int(shared.info()["threads"]) == before
    assert seen == [before + 1, 1, before] * 2


def test_run_options(runtime):
    session, options = runtime.InferenceSession(PAIR), runtime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert_exact(session.run(["n"], {"x": normal(3, 2)}, options)[0], [3, 2])
    options.terminate = True
    with pytest.raises(errors(runtime).Fail, match="terminate"):
        session.run(None, {"x": normal(3, 2)}, run_options=options)


def test_exceptions(runtime, tmp_path):
    session, kinds = runtime.InferenceSession(PAIR), errors(runtime)
    for names, feed in [
        (["z"], {"x": normal(1, 2)}),
        (None, {"x": normal(1, 2), "z": normal(1)}),
        (None, {"x": normal(1, 3)}),
        (None, {"x": np.zeros((1, 2))}),
    ]:
        with pytest.raises(kinds.InvalidArgument):
            session.run(names, feed)
    with pytest.raises(kinds.NoSuchFile):
        runtime.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(kinds.InvalidProtobuf):
        runtime.InferenceSession(b"this is no model")
    with pytest.raises(kinds.InvalidGraph):
        runtime.InferenceSession(from_text("(float[N] x) => (float[N] y) { y = Add(x) }"))
    adding = from_text("(float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }")
    with pytest.raises((kinds.Fail, kinds.RuntimeException)):
        runtime.InferenceSession(adding).run(None, {"a": normal(2), "b": normal(3)})


def test_values(runtime):
    x = normal(3, 2)
    value = runtime.OrtValue.ortvalue_from_numpy(x, "cpu", 0)
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name()
    assert facts == ([3, 2], "tensor(float)", 1, "cpu")
    assert (value.data_ptr(), value.is_tensor(), value.has_value()) == (x.ctypes.data, True, True)
    value.update_inplace(normal(3, 2, seed=1))
    assert_exact(x, normal(3, 2, seed=1))
    session = runtime.InferenceSession(PAIR)
    assert_exact(session.run(["y"], {"x": value})[0], -x)
    results = session.run_with_ort_values(None, {"x": value})
    assert_alike([y.numpy() for y in results], [-x, np.array([3, 2])])


def test_a_binding_reads_and_writes_the_callers_memory(runtime):
    session = runtime.InferenceSession(PAIR)
    x, y, binding = normal(3, 2), np.zeros((3, 2), "f4"), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("n")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_exact(y, -x)
        assert_alike(binding.copy_outputs_to_cpu(), [np.array([3, 2]), -x])
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", x[::-1])
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    target = runtime.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    assert_exact(target.numpy(), -x[::-1])
    assert binding.get_outputs()[0].data_ptr() == target.data_ptr()


def test_a_binding_writes_all_outputs_or_none():
    session, y = ours.InferenceSession(PAIR), np.zeros((3, 2), "f4")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ours.OrtValue.ortvalue_from_numpy(normal(3, 2)))
    binding.bind_ortvalue_output("y", ours.OrtValue.ortvalue_from_numpy(y))
    binding.bind_ortvalue_output("n", ours.OrtValue.ortvalue_from_shape_and_type([2], np.int32))
    with pytest.raises(ValueError, match=r"bound to 'n' is int32 of shape \(2,\)"):
        session.run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(ValueError, match="no device 'cuda'"):
        binding.bind_output("y", "cuda")


def test_a_run_in_the_background_reports_its_outputs_or_its_error():
    session, reports = ours.InferenceSession(PAIR), Queue()
    session.run_async(["n"], {"x": normal(3, 2)}, lambda *report: reports.put(report), "mine")
    (n,), *rest = reports.get(timeout=60)
    assert (n.tolist(), *rest) == ([3, 2], "mine", "")
    session.run_async(None, {}, lambda *report: reports.put(report), None)
    assert "'x' is missing" in reports.get(timeout=60)[2]


def test_a_file_without_metadata_describes_itself_as_in_onnx_runtime():
    expected = ort.InferenceSession(PAIR).get_modelmeta()
    for key, value in vars(ours.InferenceSession(memoryview(PAIR)).get_modelmeta()).items():
        assert value == getattr(expected, key)


class Scaled(nn.Module):
    def __init__(self, body, count):
        self.body, self.count = body, count

    def forward(self, x):
        return self.body(x, x[:1, :1], self.count)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_element_of_any_shape_is_a_scalar(tmp_path, shape):
    text = """(float[N, 3] x, float gain, int64 count) => (float[N, K] y) {
        kept = Range(zero, count, one)
        columns = Gather <axis = 1> (x, kept)
        y = Mul(columns, gain)
    }"""
    path = saved(tmp_path, from_text(text, zero=np.array(0), one=np.array(1)))
    x, session = normal(2, 3), ours.InferenceSession(path)
    feed = {"x": x, "gain": np.full(shape, 2, "f4"), "count": np.full(shape, 2)}
    assert_alike(session.run(None, feed), [2 * x[:, :2]])
    assert_alike(ours.load(path).predict(feed), 2 * x[:, :2])
    within = nn.Model(Scaled(ours.load_module(path), feed["count"].tolist()), 3)
    assert_alike(within.predict(x), x[0, 0] * x[:, :2])
    with pytest.raises(ValueError, match=r"'count' has shape \(2,\), but the model takes int64"):
        session.run(None, feed | {"count": np.array([2, 2])})


WITH_DEFAULTS = """(
    float[N, 4] x, float[4, K] w, float[1] gain, float power, int64[2] shape, float[1] unused
) => (float[?, ?] y) {
    product = MatMul(x, w)
    same = Identity(gain)
    scaled = Mul(product, same)
    raised = Pow(scaled, power)
    y = Reshape(raised, shape)
}"""
DEFAULTS = {
    "w": normal(4, 6),
    "gain": np.float32([2]),
    "power": np.array(2, "f4"),
    "shape": np.array([-1, 2]),
    "unused": np.float32([0]),
}


@pytest.mark.parametrize("converted", [False, True])
def test_an_input_that_has_an_initializer_may_be_fed(tmp_path, converted):
    path = saved(tmp_path, data := from_text(WITH_DEFAULTS, **DEFAULTS))
    if converted:
        ours.load(path).save(path := tmp_path / "model.safetensors")
    session, other = ours.InferenceSession(path), ort.InferenceSession(data)
    assert described(session.get_inputs()) == described(other.get_inputs())
    listed = described(session.get_overridable_initializers())
    assert listed == described(other.get_overridable_initializers())
    others = {"w": normal(4, 12), "gain": np.float32([3]), "power": np.array(3, "f4")}
    others |= {"shape": np.array([3, -1]), "unused": np.float32([1])}
    changes = [{}, *({name: value} for name, value in others.items()), others]
    for change in [*changes, {"w": normal(4, 12, seed=1)}, {"gain": None}, {}]:
        feed = {"x": normal(2, 4)} | change
        assert_alike(session.run(None, feed), other.run(None, feed))
    assert_alike(pickle.loads(pickle.dumps(session)).run(None, feed), other.run(None, feed))
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run(None, {"gain": np.float32([3])})
    with pytest.raises(ValueError, match=r"'gain' has shape \(2,\)"):
        session.run(None, feed | {"gain": normal(2)})


def test_an_initializer_that_is_no_input_cannot_be_fed(runtime):
    data = from_text("(float[N] x) => (float[N] y) { y = Mul(x, gain) }", gain=normal(1))
    with pytest.raises(errors(runtime).InvalidArgument, match="gain"):
        runtime.InferenceSession(data).run(None, {"x": normal(1), "gain": normal(1)})


@pytest.mark.parametrize(
    "text",
    [
        "(float[N, 3] x) => (y) { y = Neg(x) }",
        "(float[N, 3] x) => (float[] y) { y = MatMul(x, w) }",
        "(float[N, 3] x) => (y, z) { y = Shape(x) z = Concat <axis = 0> (x, x) }",
        "(float[N, 3] x) => (y, float[N, 3] z) { y = ReduceSum <keepdims = 0> (x) z = Abs(x) }",
        "(float[N, 3] x) => (y) { y = Cast <to = 10> (x) }",
        "(float[] x) => (y) { y = Neg(x) }",
    ],
)
def test_an_output_that_is_not_declared_is_inferred(text):
    # The weight is so large that its data is left out of the parsed model.
    data, feed = from_text(text, w=normal(3, 2000)), {"x": normal(2, 3)}
    session = ours.InferenceSession(data)
    assert described(session.get_outputs()) == described(ort.InferenceSession(data).get_outputs())
    assert_alike(session.run(None, feed), theirs(data, feed))


def test_old_files_list_every_initializer_as_an_input(runtime):
    model = onnx.load_from_string(from_text(WITH_DEFAULTS, 9, **DEFAULTS))
    model.ir_version = 3
    session = runtime.InferenceSession(model.SerializeToString())
    assert [value.name for value in session.get_inputs()] == ["x"]
    assert session.get_overridable_initializers() == []


SILERO = """
import json, sys
import numpy as np

def detect():
    # A buzz whose pitch and loudness move as a voice's do, between two silences.
    t = np.arange(24_000) / 16_000
    phase = 2 * np.pi * np.cumsum(120 + 30 * np.sin(2 * np.pi * 2 * t)) / 16_000
    formants = 600 + 250 * np.sin(2 * np.pi * 3 * t), 1500 + 500 * np.cos(2 * np.pi * 2 * t)
    voice = sum(
        np.sin(k * phase) / (1 + ((120 * k - f) / 120) ** 2) for k in range(1, 30) for f in formants
    )
    sound = np.pad(0.1 * voice * (1.1 + np.sin(2 * np.pi * 4 * t)), 8_000)
    sound = torch.from_numpy(sound).float()
    found = []
    for opset, rate in (16, 16_000), (16, 8_000), (15, 16_000):
        model = silero_vad.load_silero_vad(onnx=True, opset_version=opset)
        samples = sound[:: 16_000 // rate]
        spans = silero_vad.get_speech_timestamps(samples, model, sampling_rate=rate)
        chances = model.audio_forward(samples, rate).tolist()
        found.append([type(model.session).__module__, spans, chances])
    return found

import nativenn.onnx
sys.modules["onnxruntime"] = nativenn.onnx
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert InvalidArgument is nativenn.onnx._errors.InvalidArgument
import silero_vad, torch
ours = detect()
for name in [name for name in sys.modules if name.startswith("onnxruntime")]:
    del sys.modules[name]
print(json.dumps([ours, detect()]))
"""


@pytest.mark.skipif(not (find_spec("silero_vad") and find_spec("torch")), reason="needs silero-vad")
def test_silero_vad_runs_unchanged():
    done = subprocess.run([sys.executable, "-c", SILERO], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for found, expected in zip(*json.loads(done.stdout), strict=True):
        assert found[0].startswith("nativenn.")
        assert expected[0].startswith("onnxruntime.")
        assert found[1] == expected[1] != []
        assert_within(found[2], expected[2], OF_LARGEST)
