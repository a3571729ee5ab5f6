"""Loops that differentiate a gradient."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

from loops.parts import mlp, training_step


def gradient_penalty(device):
    critic, x = mlp(16, 32, 32, 1, activation=nn.LeakyReLU).to(device), torch.randn(16, 16, device=device)

    def loss():
        mixed = (x + torch.randn_like(x)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        return critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()

    return training_step(critic, loss)


def meta_learning(device):
    """Second-order MAML on sine waves."""
    model, tasks = mlp(1, 40, 40, 1, activation=nn.ReLU).to(device), torch.randn(4, 2, 10, 1, device=device)

    def loss():
        total = 0.0
        for support, query in tasks:
            weights = dict(model.named_parameters())
            inner = F.mse_loss(functional_call(model, weights, support), support.sin())
            slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: each - 0.01 * slope for (name, each), slope in zip(weights.items(), slopes, strict=True)}
            total = total + F.mse_loss(functional_call(model, weights, query), query.sin())
        return total

    return training_step(model, loss)


def physics_informed(device):
    """The heat equation's residual, from second derivatives."""
    model = mlp(2, 32, 32, 32, 1).to(device)

    def loss():
        points = torch.rand(64, 2, device=device, requires_grad=True)
        (first,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] - second[:, 0]).square().mean()

    return training_step(model, loss)
