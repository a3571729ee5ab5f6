"""Solvers, simulations and statistical models."""

import torch
from torch import nn
from torch.nn import functional as F

from loops.parts import mlp, training_step


def ode_solver(device):
    """Runge-Kutta steps through a small network."""
    field, start = mlp(2, 32, 2).to(device), torch.randn(16, 2, device=device)
    times = torch.linspace(0, 1, 9, device=device)

    def loss():
        y, path = start, torch.empty(len(times) - 1, *start.shape, device=device)
        for at, h in enumerate(times.diff()):
            k1 = field(y)
            k2 = field(y + h * k1 / 2)
            k3 = field(y + h * k2 / 2)
            k4 = field(y + h * k3)
            y = y + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6
            path[at] = y
        return path.abs().mean()

    return training_step(field, loss)


def particles(device):
    """A differentiable simulation that fills its buffers in place."""
    push, start = mlp(4, 16, 2).to(device), torch.randn(8, 4, device=device)

    def loss():
        state, cost = start, 0.0
        for _ in range(15):
            gaps = state[:, None, :2] - state[None, :, :2]
            force = push(state) + (gaps / (gaps.square().sum(-1, keepdim=True) + 0.1).sqrt()).sum(1)
            moved = torch.zeros_like(state)
            moved[:, 2:] = state[:, 2:] + 0.05 * force
            moved[:, :2] = state[:, :2] + 0.05 * state[:, 2:]
            state = moved
            cost += state[:, :2].norm(dim=1).mean()
        return cost

    return training_step(push, loss)


def kalman_filter(device):
    """Learns a filter's matrices through many small solves."""
    matrices = nn.ParameterList(0.5 * torch.eye(4) for _ in range(2)).to(device)
    readings, identity = torch.randn(12, 4, device=device), torch.eye(4, device=device)

    def loss():
        (move, see), mean, spread, total = matrices, torch.zeros(4, device=device), identity, 0.0
        for reading in readings:
            mean, spread = move @ mean, move @ spread @ move.T + identity
            surprise = reading - see @ mean
            gain = torch.linalg.solve(see @ spread @ see.T + identity, see @ spread).T
            mean, spread = mean + gain @ surprise, (identity - gain @ see) @ spread
            total = total + surprise @ surprise
        return total

    return training_step(matrices, loss)


def gaussian_process(device):
    """Fits a kernel's three numbers through a Cholesky factor."""
    logs = nn.ParameterList(torch.zeros(()) for _ in range(3)).to(device)
    x, y = torch.randn(24, 2, device=device), torch.randn(24, device=device)

    def loss():
        length, scale, noise = (each.exp() for each in logs)
        spread = scale * (-(x[:, None] - x).square().sum(-1) / length).exp() + (noise + 0.1) * torch.eye(24).to(x)
        return -torch.distributions.MultivariateNormal(torch.zeros_like(y), spread).log_prob(y)

    return training_step(logs, loss)


def autoencoder(device):
    """A variational one, written with `torch.distributions`."""
    parts, x = nn.ModuleList([mlp(32, 64, 16), mlp(8, 64, 32)]).to(device), torch.rand(16, 32, device=device)

    def loss():
        mean, spread = parts[0](x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, F.softplus(spread))
        likelihood = torch.distributions.Normal(parts[1](posterior.rsample()), 1.0)
        prior = torch.distributions.Normal(torch.zeros_like(mean), 1.0)
        return torch.distributions.kl_divergence(posterior, prior).sum() - likelihood.log_prob(x).sum()

    return training_step(parts, loss)
