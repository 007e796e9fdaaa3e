"""Train, check a kernel and run quantized checkpoints with only the base dependencies.

Run this with the Python of a fresh environment, in an empty folder outside the checkout.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import nativenn
from nativenn import check, datasets, nn, optim

OPTIONAL = ["Cython", "huggingface_hub", "matplotlib", "onnx", "PIL", "pytest", "sklearn", "torch"]
# The largest share of the float32 checkpoint's size that each format may take.
SIZE_LIMITS = {"int8": 0.3, "int4": 0.2, "bfloat16": 0.55}
MIN_ACCURACY = 0.7
PREDICT = """
import sys
import numpy as np
from nativenn import nn

np.save("logits.npy", nn.load(sys.argv[1]).predict(np.load("x.npy")))
"""


def check_environment():
    assert Path(nativenn.__file__).is_relative_to(sys.prefix), nativenn.__file__
    installed = [name for name in OPTIONAL if find_spec(name)]
    assert not installed, f"optional packages are installed: {installed}"


def check_kernels():
    def product(a, b):
        return np.einsum("ik,kj->ij", a, b)

    def product_without_remainder(a, b):
        length = a.shape[1] // 8 * 8
        return product(a[:, :length], b[:length])

    example = np.ones((64, 32), "float32"), np.ones((32, 16), "float32")
    report = check.check_kernel(product, np.matmul, example)
    assert report.ok, str(report)
    report = check.check_kernel(product_without_remainder, np.matmul, example)
    assert "wrong values" in [failure.problem for failure in report.failures], str(report)
    print("check_kernel passes a right kernel and fails a wrong one")


def check_accuracy(name, logits, labels):
    accuracy = np.mean(logits.argmax(axis=1) == labels)
    print(f"{name}: accuracy {accuracy:.3f}")
    assert accuracy > MIN_ACCURACY


def check_training_and_quantization():
    x, y, x_test, y_test = datasets.load_sample()
    model = nn.Model([nn.Flatten(), nn.Linear(128), nn.ReLU(), nn.Linear(10)], (1, 28, 28), seed=0)
    nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()).fit(x, y, epochs=5)
    check_accuracy("float32", model.predict(x_test), y_test)
    model.save("float32.safetensors")
    full_size = Path("float32.safetensors").stat().st_size

    np.save("x.npy", x_test)
    for name, limit in SIZE_LIMITS.items():
        quantized, path = nn.quantize(model, name), Path(f"{name}.safetensors")
        quantized.save(path)
        assert path.stat().st_size < limit * full_size, f"{path} is too large"
        subprocess.run([sys.executable, "-c", PREDICT, path], check=True)
        logits = np.load("logits.npy")
        np.testing.assert_array_equal(logits, quantized.predict(x_test))
        check_accuracy(name, logits, y_test)


if __name__ == "__main__":
    check_environment()
    check_kernels()
    check_training_and_quantization()
