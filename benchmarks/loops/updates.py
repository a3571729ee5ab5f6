"""Loops that update their weights or inputs in an unusual way."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

from loops.parts import mlp, training_step


def hand_written_sgd(device):
    model = mlp(16, 32, 32, 32, 1).to(device)
    x, y = torch.randn(16, 16, device=device), torch.randn(16, 1, device=device)
    weights = list(model.parameters())

    def step():
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for weight in weights:
                weight -= 0.01 * weight.grad
                weight.grad.zero_()

    return step


def momentum_by_hand(device):
    """An update through `.data` with its own momentum, and an average of the weights."""
    model = mlp(16, 32, 32, 4, activation=nn.ReLU).to(device)
    x, labels = torch.randn(16, 16, device=device), torch.randint(4, (16,), device=device)
    states = [(weight, torch.zeros_like(weight), weight.detach().clone()) for weight in model.parameters()]

    def step():
        model.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        for weight, speed, average in states:
            speed.mul_(0.9).add_(weight.grad)
            weight.data.add_(speed, alpha=-0.01)
            average.lerp_(weight.data, 0.01)

    return step


def adversarial(device):
    """Five steps of projected gradient ascent on the input, then one on the weights."""
    model = mlp(32, 64, 4, activation=nn.ReLU).to(device)
    x, labels = torch.randn(16, 32, device=device), torch.randint(4, (16,), device=device)

    def loss():
        shift = torch.zeros_like(x, requires_grad=True)
        for _ in range(5):
            (slope,) = torch.autograd.grad(F.cross_entropy(model(x + shift), labels), shift)
            shift.data = (shift + 0.01 * slope.sign()).clamp(-0.03, 0.03)
        return F.cross_entropy(model(x + shift.detach()), labels)

    return training_step(model, loss)


def curve_fit(device):
    """L-BFGS, which calls its closure several times in a step."""
    model, x = mlp(1, 16, 1).to(device), torch.linspace(-1, 1, 32, device=device)[:, None]
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=4, history_size=5)

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), (3 * x).sin())
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


def gan(device):
    maker, judge = mlp(8, 64, 16, activation=nn.ReLU).to(device), mlp(16, 64, 1, activation=nn.LeakyReLU).to(device)
    real = torch.randn(32, 16, device=device)

    def verdict(samples, label):
        logits = judge(samples)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    def fake():
        return maker(torch.randn(32, 8, device=device))

    train_judge = training_step(judge, lambda: verdict(real, 1) + verdict(fake().detach(), 0))
    train_maker = training_step(maker, lambda: verdict(fake(), 1))
    return lambda: (train_judge(), train_maker())


def diffusion(device):
    """A small denoiser with group norm, dropout and in-place activations, and an average of its weights."""
    blocks = [(nn.Conv1d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(True), nn.Dropout(0.1)) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*blocks)).to(device)
    average = torch.optim.swa_utils.AveragedModel(model)
    clean, kept = torch.randn(8, 8, 16, device=device), torch.linspace(0.99, 0.01, 50, device=device)

    def loss():
        share, noise = kept[torch.randint(50, (8, 1, 1), device=device)], torch.randn_like(clean)
        return F.mse_loss(model(share.sqrt() * clean + (1 - share).sqrt() * noise), noise)

    learn = training_step(model, loss)
    return lambda: (learn(), average.update_parameters(model))
