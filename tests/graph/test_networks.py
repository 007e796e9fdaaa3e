"""The functions of networks, beside PyTorch's, in float64."""

import numpy as np
import pytest

import nativenn
from nativenn import ops
from tests.bounds import assert_within
from tests.nn.support import SAME_FORMULA

LABELS = np.array([[0, 2], [1, 1]])


def case(ours, name, *shapes, twice=True, **options):
    return pytest.param(ours, name, shapes, options, twice, id=name)


@pytest.mark.parametrize(
    ("ours", "name", "shapes", "options", "twice"),
    [
        case(ops.linear, "linear", (2, 3, 4), (5, 4), (5,)),
        case(ops.linear, "linear", (4,), (5, 4)),
        case(ops.conv, "conv1d", (2, 4, 9), (6, 2, 3), (6,), stride=2, padding=1, groups=2),
        case(ops.conv, "conv2d", (2, 3, 6, 7), (4, 3, 3, 3), padding="same", dilation=(1, 2)),
        case(ops.conv, "conv3d", (1, 2, 4, 4, 4), (3, 2, 2, 2, 2), (3,), stride=(1, 2, 1)),
        case(ops.conv_transpose, "conv_transpose1d", (2, 2, 5), (2, 3, 3), stride=2),
        case(
            ops.conv_transpose,
            "conv_transpose2d",
            *[(2, 4, 3, 4), (4, 3, 3, 2), (6,)],
            **dict(stride=2, padding=1, output_padding=(1, 0), groups=2),  # noqa: C408
        ),
        case(
            ops.max_pool, "max_pool1d", (2, 2, 9), twice=False, kernel_size=3, stride=2, padding=1
        ),
        case(ops.max_pool, "max_pool2d", (2, 2, 5, 7), twice=False, kernel_size=2, ceil_mode=True),
        case(
            ops.avg_pool,
            "avg_pool2d",
            (2, 2, 5, 6),
            kernel_size=3,
            padding=1,
            count_include_pad=False,
        ),
        case(ops.avg_pool, "avg_pool3d", (1, 2, 4, 4, 5), kernel_size=2),
        case(ops.interpolate, "interpolate", (2, 2, 5), size=8, mode="linear"),
        case(ops.interpolate, "interpolate", (2, 2, 3, 4), scale_factor=2),
        case(ops.cross_entropy, "cross_entropy", (2, 3, 2), twice=False),
    ],
)
def test_values_and_gradients(torch, backend, rng, ours, name, shapes, options, twice):
    arrays = [rng.normal(size=shape) for shape in shapes]
    extra = [LABELS] * (name == "cross_entropy")

    def loss(arrays):
        return ops.sum(ops.sin(ours(*arrays, *extra, **options)))

    def slope(arrays):
        return sum(ops.sum(g * g) for g in nativenn.grad(loss)(arrays))

    inputs = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = getattr(torch.nn.functional, name)(*inputs, *map(torch.tensor, extra), **options)
    expected = [y, *torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)]
    found = [ours(*arrays, *extra, **options), *nativenn.grad(loss, backend=backend)(arrays)]
    if twice:
        expected += torch.autograd.grad(sum((g * g).sum() for g in expected[1:]), inputs)
        found += nativenn.grad(slope, backend=nativenn.Chain(backend))(arrays)
    for a, b in zip(found, expected, strict=True):
        assert_within(a, b.detach().numpy(), SAME_FORMULA * max(1, b.abs().max().item()))
