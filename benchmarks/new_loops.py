"""More small training loops."""

import itertools
import random

import numpy as np
import torch
from loops import mlp, training_step
from torch import nn
from torch.nn import functional as F


def ppo(device):
    """Acts under `no_grad` through NumPy, then takes clipped updates on minibatches."""
    parts = nn.ModuleList([mlp(6, 32, 32, 3), mlp(6, 32, 32, 1)]).to(device)
    (actor, critic), rng = parts, np.random.default_rng(0)
    optimizer = torch.optim.Adam(parts.parameters(), 3e-4)
    states, actions, odds = torch.zeros(16, 4, 6), torch.zeros(16, 4, dtype=torch.long), torch.zeros(16, 4)

    def step():
        seen = rng.standard_normal((4, 6), dtype=np.float32)
        for at in range(16):
            states[at] = torch.from_numpy(seen)
            with torch.no_grad():
                choice = torch.distributions.Categorical(logits=actor(states[at].to(device)))
                actions[at] = action = choice.sample()
                odds[at] = choice.log_prob(action)
            seen = np.roll(seen, 1, 1) + action.cpu().numpy()[:, None].astype(np.float32) - 1
        for rows in torch.randperm(64).chunk(2):
            state, action, old = (each.flatten(0, 1)[rows].to(device) for each in (states, actions, odds))
            choice = torch.distributions.Categorical(logits=actor(state))
            gain = state[:, 0] - critic(state)[:, 0]
            ratio = (choice.log_prob(action) - old).exp()
            clipped = torch.min(ratio * gain.detach(), ratio.clamp(0.8, 1.2) * gain.detach())
            optimizer.zero_grad()
            (gain.square() - clipped - 0.01 * choice.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(parts.parameters(), 0.5)
            optimizer.step()

    return step


def tree_net(device):
    """A recursive net over a new random tree at each step."""
    parts = nn.ModuleList([nn.Embedding(30, 24), nn.Linear(48, 24), nn.Linear(24, 2)]).to(device)
    words, rng = torch.randint(30, (16,), device=device), random.Random(0)

    def encode(low, high):
        if high - low == 1:
            return parts[0](words[low])
        middle = rng.randrange(low + 1, high)
        return parts[1](torch.cat([encode(low, middle), encode(middle, high)])).tanh()

    return training_step(parts, lambda: -parts[2](encode(0, 16)).log_softmax(0)[0])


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


def tagger(device):
    """A conditional random field, with its forward algorithm in a Python loop."""
    parts = nn.ModuleDict({"embed": nn.Embedding(40, 16), "read": nn.GRU(16, 16), "score": nn.Linear(16, 5)})
    parts.moves = nn.Parameter(torch.randn(5, 5))
    parts.to(device)
    words, tags = torch.randint(40, (12,), device=device), torch.randint(5, (12,), device=device)

    def loss():
        scores = parts.score(parts.read(parts.embed(words))[0])
        total, gold = scores[0], scores[0, tags[0]]
        for row, (before, tag) in zip(scores[1:], itertools.pairwise(tags), strict=True):
            total = torch.logsumexp(total[:, None] + parts.moves + row, 0)
            gold = gold + parts.moves[before, tag] + row[tag]
        return total.logsumexp(0) - gold

    return training_step(parts, loss)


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


def gaussian_process(device):
    """Fits a kernel's three numbers through a Cholesky factor."""
    logs = nn.ParameterList(torch.zeros(()) for _ in range(3)).to(device)
    x, y = torch.randn(24, 2, device=device), torch.randn(24, device=device)

    def loss():
        length, scale, noise = (each.exp() for each in logs)
        spread = scale * (-(x[:, None] - x).square().sum(-1) / length).exp() + (noise + 0.1) * torch.eye(24).to(x)
        return -torch.distributions.MultivariateNormal(torch.zeros_like(y), spread).log_prob(y)

    return training_step(logs, loss)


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
