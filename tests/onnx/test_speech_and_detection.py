"""Published voices and a two-stage detector, beside ONNX Runtime."""

import numpy as np
import pytest

import nativenn.onnx
from nativenn.onnx import InferenceSession
from tests.bounds import assert_within
from tests.onnx.support import assert_alike, from_text, normal, onnx, ort, run_node, theirs

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"

VOCODER = 2e-3
"""Relative to the loudest sample. A hundred layers magnify rounding to about a tenth of this."""
SINES = 1e-2
"""The same for Kokoro, whose source takes sines of 5,000 radians, which float32 has to 3e-3."""
SAME_SPECTRUM = 0.96
"""The correlation of Kokoro's log spectra. It takes the phases of bins that hold only rounding, so
ONNX Runtime agrees with itself, unoptimised, to 0.985. Phases of -pi in place of pi give 0.93."""


def test_piper_speaks_through_its_own_package(download, monkeypatch, traces):
    piper = pytest.importorskip("piper")
    path, config = download(*PIPER), download(PIPER[0], f"{PIPER[1]}.json")
    reference = piper.PiperVoice.load(path, config)
    monkeypatch.setattr(piper.voice, "onnxruntime", nativenn.onnx)
    voice = piper.PiperVoice.load(path, config)
    assert type(voice.session) is InferenceSession
    quiet = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    text = "Good morning. It is raining. Bring a coat. See you at noon."
    spoken = [
        [chunk.audio_float_array for chunk in each.synthesize(text, quiet)]
        for each in (voice, reference)
    ]
    assert len({len(sound) for sound in spoken[0]}) == 4
    for sound, expected in zip(*spoken, strict=True):
        assert_within(sound, expected, VOCODER * np.abs(expected).max())
    first, second = (next(iter(voice.synthesize("Hello there."))) for _ in range(2))
    assert not np.array_equal(first.audio_float_array, second.audio_float_array)
    assert len(traces) == 2


def log_spectra(sound):
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 512)[::256]
    return np.log(np.abs(np.fft.rfft(frames * np.hanning(512))) + 1e-3).ravel()


def with_a_switch_for_phases(model):
    """Add the input ``steady``, which puts the source's magnitudes in place of its phases."""
    prefix, graph = "/decoder/decoder/generator/", model.graph
    place = [node.name for node in graph.node].index(f"{prefix}Concat_3")
    magnitudes, phases = graph.node[place].input
    graph.node[place].input[1] = "chosen"
    choice = onnx.helper.make_node("Where", ["steady", magnitudes, phases], ["chosen"])
    graph.node.insert(place, choice)
    graph.input.append(onnx.helper.make_tensor_value_info("steady", onnx.TensorProto.BOOL, []))
    return model.SerializeToString()


def test_kokoro_has_the_same_spectrum_and_without_phases_the_same_samples(download):
    model = with_a_switch_for_phases(onnx.load(download(*KOKORO)))
    sessions = InferenceSession(model), ort.InferenceSession(model)
    feed = {
        "input_ids": np.array([[0, 65, 156, 86, 54, 16, 56, 156, 43, 135, 4, 0]]),
        "style": np.random.default_rng(2).normal(0, 0.15, (1, 256)).astype("float32"),
        "speed": np.array([2], "float32"),
    }
    sound, expected = (each.run(None, feed | {"steady": np.array(False)})[0] for each in sessions)
    assert sound.shape == expected.shape
    assert np.corrcoef(log_spectra(sound), log_spectra(expected))[0, 1] > SAME_SPECTRUM
    sound, expected = (each.run(None, feed | {"steady": np.array(True)})[0] for each in sessions)
    assert_within(sound, expected, SINES * np.abs(expected).max())


def test_a_spectrum_has_no_imaginary_part_that_would_turn_pi_into_minus_pi():
    signal = np.concatenate([np.full(8, -0.5), np.zeros(4)]).astype("float32").reshape(1, -1, 1)
    (spectra,) = run_node("STFT", [signal, np.array(4), np.ones(4, "float32")])
    assert (spectra[0, :2, :, 1] > 0).all()
    assert_within(spectra[0, :2], [[[-2, 0], [0, 0], [0, 0]]] * 2, np.finfo("float64").eps)
    assert not spectra[0, 2].any()


DETECTOR = """(float[1, 3, height, width] image, float least) => (boxes, labels, scores) {
    features = Conv<strides=[4, 4]>(image, stem)
    raw = Conv(features, proposer)
    cells = Reshape(raw, five_rows)
    offsets, logits = Split<axis=1>(cells, four_and_one)
    chances = Sigmoid(logits)
    spread = Sigmoid(offsets)
    pixels = Mul(spread, extent)
    proposals = Transpose<perm=[0, 2, 1]>(pixels)
    kept = NonMaxSuppression(proposals, chances, most, overlap, least)
    numbers = Gather<axis=1>(kept, two)
    images = Gather<axis=1>(kept, zero)
    listed = Gather(proposals, zero)
    regions = Gather(listed, numbers)
    crops = RoiAlign<output_height=2, output_width=2, spatial_scale=0.25>(features, regions, images)
    rows = Flatten(crops)
    classes = MatMul(rows, head)
    shares = Softmax(classes)
    best = ArgMax<axis=1, keepdims=0>(shares)
    objects = NonZero(best)
    places = Gather(objects, zero)
    boxes = Gather(regions, places)
    labels = Gather(best, places)
    is_object = Greater(best, zero)
    scores = Compress<axis=0>(shares, is_object)
}"""


def test_a_detector_finds_many_boxes_one_or_none(traces):
    model = from_text(
        DETECTOR,
        stem=normal(8, 3, 4, 4) / 7,
        proposer=normal(5, 8, 1, 1) / 3,
        head=normal(32, 3),
        extent=np.array([[10], [10], [40], [40]], "float32"),
        five_rows=np.array([1, 5, -1]),
        four_and_one=np.array([4, 1]),
        most=np.array(20),
        overlap=np.array(0.6, "float32"),
        zero=np.array(0),
        two=np.array(2),
    )
    session, counts = InferenceSession(model), set()
    for side in range(40, 72, 4):
        for least in (0.3, 0.8, 0.88, 2):
            feed = {"image": normal(1, 3, side, 100 - side), "least": np.array(least, "float32")}
            found = session.run(None, feed)
            assert_alike(found, theirs(model, feed))
            counts.add(len(found[0]))
    assert {0, 1} < counts
    assert len(traces) < 8 < len(counts)
