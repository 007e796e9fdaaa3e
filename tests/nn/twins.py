"""ResNet-50 and MobileNetV2 as PyTorch functions of a state dict, and the GPT as a module."""

import torch
from torch.nn import functional as f


def _tensors(state):
    return {name: torch.from_numpy(array) for name, array in state.items()}


def _normed(w, x, conv, norm, stride=1):
    weight = w[f"{conv}.weight"]
    x = f.conv2d(x, weight, None, stride, weight.shape[2] // 2, 1, x.shape[1] // weight.shape[1])
    names = ("running_mean", "running_var", "weight", "bias")
    return f.batch_norm(x, *(w[f"{norm}.{name}"] for name in names))


def resnet50(state, x):
    w = _tensors(state)
    x = f.max_pool2d(_normed(w, torch.from_numpy(x), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        for i in range(depth):
            at, stride = f"layer{stage}.{i}", 2 if stage > 1 and i == 0 else 1
            y = _normed(w, x, f"{at}.conv1", f"{at}.bn1").relu()
            y = _normed(w, y, f"{at}.conv2", f"{at}.bn2", stride).relu()
            if i == 0:
                x = _normed(w, x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = (x + _normed(w, y, f"{at}.conv3", f"{at}.bn3")).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def mobilenet_v2(state, x):
    w = _tensors(state)

    def unit(x, at, stride=1):
        return f.relu6(_normed(w, x, f"{at}.0", f"{at}.1", stride))

    x = unit(unit(torch.from_numpy(x), "features.0", 2), "features.1.conv.0")
    x = _normed(w, x, "features.1.conv.1", "features.1.conv.2")
    for i in range(2, 18):
        at = f"features.{i}.conv"
        y = unit(unit(x, f"{at}.0"), f"{at}.1", 2 if i in (2, 4, 7, 14) else 1)
        y = _normed(w, y, f"{at}.2", f"{at}.3")
        x = x + y if x.shape == y.shape else y
    pooled = unit(x, "features.18").mean((2, 3))
    return f.linear(pooled, w["classifier.1.weight"], w["classifier.1.bias"])


class Gpt(torch.nn.Module):
    def __init__(self, vocab_size, *, width, depth, heads, length):
        super().__init__()
        self.tokens = torch.nn.Embedding(vocab_size, width)
        self.positions = torch.nn.Embedding(length, width)
        settings = (width, heads, 4 * width, 0.0, "gelu")
        self.blocks = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(*settings, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, ids):
        steps = ids.shape[1]
        x = self.tokens(ids) + self.positions.weight[:steps]
        for block in self.blocks:
            x = block(x, torch.ones(steps, steps, dtype=torch.bool).triu(1))
        return self.norm(x) @ self.tokens.weight.T
