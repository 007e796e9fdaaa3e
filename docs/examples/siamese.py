"""A siamese network, whose two inputs share weights, on the sample of Fashion-MNIST."""

import numpy as np

import nativenn
from nativenn import nn, ops, optim


class Siamese(nn.Module):
    def __init__(self):
        stage = [nn.Conv2d(8, 3), nn.ReLU(), nn.MaxPool2d(2)]
        self.embed = nn.Sequential([*stage, *stage, nn.Flatten(), nn.Linear(16)])

    def forward(self, a, b):
        return ops.sqrt(ops.sum((self.embed(a) - self.embed(b)) ** 2, axis=1) + 1e-6)


@nn.loss
def contrastive(distance, same):
    return ops.mean(same * distance**2 + (1 - same) * ops.relu(1 - distance) ** 2)


def main():
    data, rng = nativenn.datasets.load_sample(), np.random.default_rng(0)
    images, labels = np.asarray(data.x_train), data.y_train

    # Half of the pairs are of one class, and the others are drawn at random.
    first = np.argsort(labels, kind="stable")
    second = np.where(rng.random(len(first)) < 0.5, np.roll(first, 1), rng.permutation(first))
    pairs, same = {"a": images[first], "b": images[second]}, labels[first] == labels[second]

    siamese = nn.Model(Siamese(), {"a": (1, 28, 28), "b": (1, 28, 28)})
    nn.Trainer(siamese, contrastive, optim.Adam(0.003)).fit(pairs, same, epochs=5)
    return np.mean((siamese.predict(pairs) < 0.5) == same)


if __name__ == "__main__":
    print(f"{main():.0%} of the pairs are judged rightly")
