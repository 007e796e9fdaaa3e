"""A step of both networks of docs/examples/gan.py, beside the same in PyTorch."""

import itertools

import numpy as np
import torch

import nativenn
from benchmarks.race import Workload, assert_agree
from nativenn import nn, ops, optim

NAME = "GAN step with a gradient penalty"
LATENT, BATCH, BATCHES = 64, 64, 32
BETAS = 0.5, 0.9


def mlp(outputs):
    hidden = [nn.Linear(256), nn.LeakyReLU(0.2)]
    return [*hidden, *hidden, nn.Linear(outputs)]


def torch_mlp(inputs, outputs):
    linear, activation = torch.nn.Linear, torch.nn.LeakyReLU(0.2)
    return [linear(inputs, 256), activation, linear(256, 256), activation, linear(256, outputs)]


class Critic(nn.Module):
    """Unless it is ``noisy``, pixels stand for its draws, so that both sides can be compared."""

    def __init__(self, generator, noisy):
        self.net, self.generator, self.noisy = nn.Sequential(mlp(1)), generator, noisy

    def forward(self, real):
        if not self.training:
            return self.net(real)
        noise, share = real[:, :LATENT], real[:, :1]
        if self.noisy:
            noise, share = ops.random_normal(noise.shape), ops.random_uniform(share.shape)
        fake = self.generator(noise)
        slopes = nativenn.grad(lambda x: self.net(x).sum())(fake + share * (real - fake))
        return self.net(real), self.net(fake), slopes


@nn.loss
def critic_loss(output):
    real, fake, slopes = output
    return ops.mean(fake - real) + 10 * ops.mean((ops.norm(slopes, axis=1) - 1) ** 2)


class Ours:
    def __init__(self, noisy, lr):
        self.generator = nn.Model([*mlp(784), nn.Sigmoid()], LATENT)
        self.critic = critic = nn.Model(Critic(self.generator, noisy), 784, seed=1)
        generator_loss = nn.loss(lambda fake: -critic(fake).mean())
        self.judging = nn.Trainer(critic, critic_loss, optim.Adam(lr, betas=BETAS))
        self.forging = nn.Trainer(self.generator, generator_loss, optim.Adam(lr, betas=BETAS))

    def step(self, real, noise):
        return self.judging.step(real), self.forging.step(noise)


class Theirs:
    def __init__(self, ours, noisy, lr):
        self.generator = torch.nn.Sequential(*torch_mlp(LATENT, 784), torch.nn.Sigmoid())
        self.critic, self.noisy = torch.nn.Sequential(*torch_mlp(784, 1)), noisy
        for twin, model in (self.generator, ours.generator), (self.critic, ours.critic):
            state = model.state_dict().items()
            twin.load_state_dict({k.removeprefix("net."): torch.from_numpy(a) for k, a in state})
        self.weights = list(self.generator.parameters())
        self.judging = torch.optim.Adam(self.critic.parameters(), lr, BETAS, fused=True)
        self.forging = torch.optim.Adam(self.weights, lr, BETAS, fused=True)

    def step(self, real, noise):
        real, noise = torch.from_numpy(real), torch.from_numpy(noise)
        return self.judge(real), self.forge(noise)

    def judge(self, real):
        noise, share = real[:, :LATENT], real[:, :1]
        if self.noisy:
            noise, share = torch.randn(noise.shape), torch.rand(share.shape)
        with torch.no_grad():
            fake = self.generator(noise)
        mixed = torch.lerp(fake, real, share).requires_grad_()
        (slopes,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        penalty = torch.mean((slopes.norm(dim=1) - 1) ** 2)
        loss = torch.mean(self.critic(fake) - self.critic(real)) + 10 * penalty
        self.judging.zero_grad()
        loss.backward()
        self.judging.step()
        return loss.item()

    def forge(self, noise):
        loss = -self.critic(self.generator(noise)).mean()
        self.forging.zero_grad()
        loss.backward(inputs=self.weights)  # The critic's weights get no gradient.
        self.forging.step()
        return loss.item()


def same_gradients(batch):
    ours = Ours(noisy=False, lr=0.0)
    theirs = Theirs(ours, noisy=False, lr=0.0)
    for mine, other in zip(ours.step(*batch), theirs.step(*batch), strict=True):
        assert_agree(NAME, mine, other)
    for model, twin in (ours.generator, theirs.generator), (ours.critic, theirs.critic):
        grads = np.concatenate([t.ravel() for t in model.gradients().values()])
        assert_agree(NAME, grads, torch.cat([p.grad.ravel() for p in twin.parameters()]))


def training():
    rng = np.random.default_rng(0)
    pixels = rng.random((BATCHES, BATCH, 784), np.float32)
    data = list(zip(pixels, rng.standard_normal((BATCHES, BATCH, LATENT), np.float32), strict=True))
    ours, stream = Ours(noisy=True, lr=2e-4), itertools.cycle(data)
    theirs = Theirs(ours, noisy=True, lr=2e-4)
    yield Workload(
        NAME,
        lambda: ours.step(*next(stream)),
        {"PyTorch": lambda: theirs.step(*next(stream))},
        verify=lambda: same_gradients(data[0]),
        gradients=True,
    )
