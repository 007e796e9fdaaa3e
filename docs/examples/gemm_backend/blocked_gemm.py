"""A backend with one kernel, which trains a whole network when it is chained to another.

Install this folder with pip. Then ``nativenn check blocked`` checks the kernel, and
``python -m blocked_gemm`` trains on it.
"""

import numpy as np

import nativenn
from nativenn import traits

DEPTH = 256


class BlockedGemm(traits.Gemm):
    """Matrix products that go through the inner axis one block at a time."""

    name = "blocked"

    def _gemm(self, out, a, b, trans_a, trans_b, alpha, beta):
        a = a.swapaxes(-1, -2) if trans_a else a
        b = b.swapaxes(-1, -2) if trans_b else b
        # With a beta of 0, out may hold NaN, so it must not even be multiplied by 0.
        total = beta * out if beta else np.zeros_like(out)
        for k in range(0, a.shape[-1], DEPTH):
            total += alpha * (a[..., k : k + DEPTH] @ b[..., k : k + DEPTH, :])
        out[...] = total


def main():
    from nativenn import datasets, models, nn, optim

    chain = nativenn.Chain("blocked", "native")
    model = models.mlp(backend=chain, seed=0)
    data = datasets.load_sample()
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=1e-3))
    trainer.fit(data.x_train, data.y_train, epochs=5, batch_size=64)
    print(chain.report())
    print(f"test accuracy {np.mean(model.predict(data.x_test).argmax(1) == data.y_test):.3f}")


if __name__ == "__main__":
    main()
