"""A network that solves ``u'' + u = 0``, from ``u(0) = 0`` and ``u'(0) = 1``.

The samples do not affect each other, so the gradient of their sum holds each one's derivative.
"""

import numpy as np

import nativenn
from nativenn import nn, ops, optim


class Oscillator(nn.Module):
    def __init__(self):
        self.net = nn.Sequential([nn.Linear(32), nn.Tanh(), nn.Linear(32), nn.Tanh(), nn.Linear(1)])

    def u(self, t):
        return t + t**2 * self.net(t)  # which meets both initial conditions

    def forward(self, t):
        speed = nativenn.grad(lambda t: self.u(t).sum())
        acceleration = nativenn.grad(lambda t: speed(t).sum())
        return self.u(t), acceleration(t)


@nn.loss
def residual(output, force):
    u, acceleration = output
    return ops.mean((acceleration + u - force) ** 2)


def main():
    t = np.linspace(0, np.pi, 128)[:, None]
    solution = nn.Model(Oscillator(), 1)
    trainer = nn.Trainer(solution, residual, optim.Adam(lambda step: 0.01 * 0.997**step))
    trainer.fit(t, np.zeros_like(t), epochs=1000, batch_size=128)
    return np.abs(solution.predict(t)[0] - np.sin(t)).max()


if __name__ == "__main__":
    print(f"The largest difference from sin(t) is {main():.4f}")
