"""The GPT as a PyTorch module. The other ready-made networks' twins are in ``benchmarks``."""

import torch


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
