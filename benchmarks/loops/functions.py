"""Loops with custom Functions, hooks or checkpoints."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from loops.parts import training_step


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient / (1 + 10 * potential.abs()) ** 2


def spiking(device):
    layers = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 10)]).to(device)
    inputs, labels = torch.rand(16, 8, 32, device=device), torch.randint(10, (8,), device=device)

    def loss():
        potentials, total = [0.0, 0.0], 0.0
        for x in inputs:
            for at, layer in enumerate(layers):
                potential = 0.9 * potentials[at] + layer(x)
                x = Spike.apply(potential - 0.5)
                potentials[at] = potential * (1 - x)
            total = total + x
        return F.cross_entropy(total, labels)

    return training_step(layers, loss)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.inside = x.abs() < 8 * scale
        return (x / scale).round().clamp_(-8, 7).mul_(scale)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.inside, None


def quantized(device):
    """Straight-through rounding that keeps its mask on `ctx`, with hooks that clip gradients."""
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4)).to(device)
    inputs = torch.randn(16, 32, device=device)
    for weight in layers.parameters():
        weight.register_hook(lambda gradient: gradient.clamp(-1, 1))

    def loss():
        x = inputs
        for layer in layers:
            x = F.linear(Round.apply(x, 0.25), Round.apply(layer.weight, 0.02), layer.bias).relu()
        return F.mse_loss(x, inputs)

    return training_step(layers, loss)


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x):
        return self.frozen(x) + 0.5 * self.up(self.down(x))


def lora_checkpointed(device):
    blocks = [nn.Sequential(nn.LayerNorm(32), LowRank(32), nn.GELU(), LowRank(32)) for _ in range(4)]
    model, inputs = nn.ModuleList(blocks).to(device), torch.randn(4, 16, 32, device=device)

    def loss():
        x = inputs
        for block in model:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    return training_step(model, loss)
