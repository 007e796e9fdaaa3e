"""PyTorch's CPU kernels as a backend, to check them and to time them beside the others.

In this folder, run ``nativenn check torch_backend:Torch``.
"""

import numpy as np
import torch
from torch.nn import functional, grad

from nativenn import Unsupported, traits


def wrap(array):
    """Return a tensor on an input's own memory, unless that is read-only, which PyTorch lacks."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def geometry(window, *tensors):
    """Return a window as PyTorch's keywords, which have one padding for both ends of an axis."""
    if any(before != after for before, after in window.padding):
        raise Unsupported("PyTorch has no uneven padding")
    if any(t.size == 0 for t in tensors):
        raise Unsupported("PyTorch takes few empty tensors")
    padding = [before for before, _ in window.padding]
    return {"stride": window.stride, "padding": padding, "dilation": window.dilation}


class Torch(
    traits.Linear,
    traits.Conv2d,
    traits.MaxPool2d,
    traits.Sigmoid,
    traits.Tanh,
    traits.Softmax,
    traits.Interpolate,
    traits.BatchNorm,
):
    """Hooks that are left out, such as `_softmax_grad`, raise `Unsupported` by default."""

    def info(self):
        return {"PyTorch": torch.__version__, "threads": str(torch.get_num_threads())}

    def _gemm(self, out, a, b, trans_a, trans_b, alpha, beta):
        out, a, b = wrap(out), wrap(a), wrap(b)
        update = out.addmm_ if out.ndim == 2 else out.baddbmm_
        update(a.mT if trans_a else a, b.mT if trans_b else b, alpha=alpha, beta=beta)

    def _bias_add(self, dst, bias, axis):
        wrap(dst).movedim(axis, -1).add_(wrap(bias))

    def _relu(self, out, x):
        torch.clamp_min(wrap(x), 0, out=wrap(out))

    def _sigmoid(self, out, x):
        torch.sigmoid(wrap(x), out=wrap(out))

    def _tanh(self, out, x):
        torch.tanh(wrap(x), out=wrap(out))

    def _softmax(self, out, x, axis):
        out[...] = torch.softmax(wrap(x), axis).numpy()

    def _log_softmax(self, out, x, axis):
        out[...] = torch.log_softmax(wrap(x), axis).numpy()

    def _conv2d_forward(self, out, x, w, window, groups):
        options = geometry(window, x, w)
        out[...] = functional.conv2d(wrap(x), wrap(w), groups=groups, **options).numpy()

    def _conv2d_backward_input(self, out, dy, w, window, groups):
        options = geometry(window, dy, w)
        out[...] = grad.conv2d_input(out.shape, wrap(w), wrap(dy), groups=groups, **options).numpy()

    def _conv2d_backward_filter(self, out, x, dy, window, groups):
        options = geometry(window, x, dy)
        dw = grad.conv2d_weight(wrap(x), out.shape, wrap(dy), groups=groups, **options)
        out[...] = dw.numpy()

    def _max_pool2d(self, out, x, window):
        self._max_pool2d_with_indices(out, np.empty(out.shape, np.int64), x, window)

    def _max_pool2d_with_indices(self, out, indices, x, window):
        options = geometry(window, x)
        if any(2 * p > k for p, k in zip(options["padding"], window.kernel, strict=True)):
            raise Unsupported("PyTorch pads by at most half the kernel")
        # The shape of out says how many windows count. ceil_mode never makes fewer.
        y, where = functional.max_pool2d(
            wrap(x), window.kernel, ceil_mode=True, return_indices=True, **options
        )
        rows, columns = out.shape[2:]
        out[...], indices[...] = (t.numpy()[..., :rows, :columns] for t in (y, where))

    def _interpolate(self, out, x, mode, align_corners):
        linear = {3: "linear", 4: "bilinear", 5: "trilinear"}[x.ndim]
        name = {"nearest": "nearest", "linear": linear, "cubic": x.ndim == 4 and "bicubic"}.get(
            mode
        )
        if not name:
            raise Unsupported("PyTorch has cubic for images only, and no lanczos3")
        align = None if mode == "nearest" else align_corners
        y = functional.interpolate(wrap(x), out.shape[2:], mode=name, align_corners=align)
        out[...] = y.numpy()

    def _batch_norm(self, out, x, mean, var, weight, bias, eps):
        if x.size:
            out[...] = functional.batch_norm(
                *map(wrap, (x, mean, var, weight, bias)), eps=eps
            ).numpy()
