"""A Wasserstein GAN with a gradient penalty, on the sample of Fashion-MNIST.

Each network has a trainer of its own, and calls the other, which does not learn from that call.
"""

import numpy as np

import nativenn
from nativenn import nn, ops, optim

LATENT, BATCH = 64, 64


def mlp(outputs):
    hidden = [nn.Linear(256), nn.LeakyReLU(0.2)]
    return [*hidden, *hidden, nn.Linear(outputs)]


class Critic(nn.Module):
    def __init__(self):
        self.net = nn.Sequential(mlp(1))

    def forward(self, real):
        if not self.training:
            return self.net(real)
        fake = generator(ops.random_normal((real.shape[0], LATENT)))
        mixed = fake + ops.random_uniform((real.shape[0], 1)) * (real - fake)
        slopes = nativenn.grad(lambda x: self.net(x).sum())(mixed)
        return self.net(real), self.net(fake), slopes


generator = nn.Model([mlp(784), nn.Sigmoid()], LATENT)
critic = nn.Model(Critic(), 784, seed=1)


@nn.loss
def generator_loss(fake):
    return -critic(fake).mean()


@nn.loss
def critic_loss(output):
    real, fake, slopes = output
    return ops.mean(fake - real) + 10 * ops.mean((ops.norm(slopes, axis=1) - 1) ** 2)


def main(steps=3000):
    rng = np.random.default_rng(0)
    pixels = np.asarray(nativenn.datasets.load_sample().x_train).reshape(-1, 784)
    judging = nn.Trainer(critic, critic_loss, optim.Adam(5e-4, betas=(0.5, 0.9)))
    forging = nn.Trainer(generator, generator_loss, optim.Adam(2e-4, betas=(0.5, 0.9)))
    for step in range(steps):
        loss = judging.step(pixels[rng.integers(len(pixels), size=BATCH)])
        forging.step(rng.normal(size=(BATCH, LATENT)))
        if step % 100 == 0:
            print(f"step {step}: the critic's loss is {loss:.2f}")
    return generator.predict(rng.normal(size=(256, LATENT))), pixels


if __name__ == "__main__":
    main()
