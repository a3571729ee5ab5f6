"""Loops that were written after gradsan was tuned, and so show its cost on other people's code."""

import copy
import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from loops.parts import mlp, training_step


def actor_critic(device):
    """A recurrent policy that hands each action to NumPy while its graph grows."""
    parts = nn.ModuleList([nn.LSTMCell(5, 32), nn.Linear(32, 3), nn.Linear(32, 1)]).to(device)
    cell, actor, critic = parts
    rng = np.random.default_rng(0)

    def loss():
        seen, state, total = rng.standard_normal((4, 5)), None, 0.0
        for _ in range(10):
            state = cell(torch.tensor(seen, dtype=torch.float32, device=device), state)
            odds = actor(state[0]).log_softmax(1)
            action = odds.exp().multinomial(1)
            seen = 0.9 * seen + action.cpu().numpy() - 1
            gain = torch.from_numpy(seen[:, :1]).float().to(device) - critic(state[0])
            total = total + (gain.pow(2) - odds.gather(1, action) * gain.detach()).sum()
        return total

    return training_step(parts, loss)


def soft_actor_critic(device):
    """Twin critics, a squashed Gaussian policy, and targets that follow under `no_grad`."""
    actor, critics = mlp(6, 64, 4).to(device), nn.ModuleList(mlp(8, 64, 1) for _ in range(2)).to(device)
    targets, (before, after) = copy.deepcopy(critics), torch.randn(2, 32, 6, device=device)
    taken = torch.rand(32, 2, device=device)

    def worth(networks, state):
        mean, spread = actor(state).chunk(2, 1)
        choice = torch.distributions.Normal(mean, spread.clamp(-5, 2).exp())
        action = (raw := choice.rsample()).tanh()
        odds = (choice.log_prob(raw) - torch.log(1 - action.pow(2) + 1e-6)).sum(1, keepdim=True)
        return torch.min(*(each(torch.cat([state, action], 1)) for each in networks)) - 0.2 * odds

    def error():
        with torch.no_grad():
            wanted = 1 + 0.99 * worth(targets, after)
        return sum(F.mse_loss(each(torch.cat([before, taken], 1)), wanted) for each in critics)

    learn = [training_step(critics, error), training_step(actor, lambda: -worth(critics, before).mean())]

    def step():
        for part in learn:
            part()
        with torch.no_grad():
            for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
                slow.mul_(0.995).add_(0.005 * fast)

    return step


class Adjoint(torch.autograd.Function):
    """Euler steps that are retraced in backward, each with a backward of its own."""

    @staticmethod
    def forward(ctx, field, y, *weights):
        for _ in range(6):
            y = y + 0.1 * field(y)
        ctx.field = field
        ctx.save_for_backward(y, *weights)
        return y

    @staticmethod
    def backward(ctx, adjoint):
        y, *weights = ctx.saved_tensors
        sums = [torch.zeros_like(weight) for weight in weights]
        for _ in range(6):
            with torch.enable_grad():
                slope = ctx.field(y := y.detach().requires_grad_())
                of_y, *of_weights = torch.autograd.grad(slope, [y, *weights], 0.1 * adjoint)
            y, adjoint = y - 0.1 * slope, adjoint + of_y
            sums = [total + part for total, part in zip(sums, of_weights, strict=True)]
        return None, adjoint, *sums


def adjoint_ode(device):
    field, start = mlp(4, 32, 4).to(device), torch.randn(16, 4, device=device)
    return training_step(field, lambda: Adjoint.apply(field, start, *field.parameters()).square().mean())


def clipped_critic(device):
    """A Wasserstein critic whose weights are clipped through `.data`."""
    critic, (real, fake) = mlp(16, 64, 64, 1, activation=nn.ReLU).to(device), torch.randn(2, 32, 16, device=device)
    optimizer = torch.optim.RMSprop(critic.parameters(), 5e-5)

    def step():
        optimizer.zero_grad()
        (critic(fake).mean() - critic(real).mean()).backward()
        optimizer.step()
        for weight in critic.parameters():
            weight.data.clamp_(-0.05, 0.05)

    return step


def attention_decoder(device):
    """Writes one token at a time, and attends to all that it has written."""
    parts = nn.ModuleList([nn.Embedding(40, 32), nn.Linear(32, 96), nn.LayerNorm(32), nn.Linear(32, 40)]).to(device)
    embed, project, norm, head = parts
    tokens = torch.randint(40, (9, 4), device=device)

    def loss():
        keys, values, total = [], [], 0.0
        for token, following in itertools.pairwise(tokens):
            query, key, value = project(x := embed(token)).chunk(3, 1)
            keys.append(key)
            values.append(value)
            shares = torch.einsum("bd,tbd->tb", query, torch.stack(keys)).softmax(0)
            x = norm(x + (shares[..., None] * torch.stack(values)).sum(0))
            total += F.cross_entropy(head(x), following)
        return total

    return training_step(parts, loss)


def contrastive(device):
    """Two noisy views through batch norm, with a masked matrix of similarities."""
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(True), nn.Linear(64, 16)).to(device)
    x, partners = torch.randn(16, 32, device=device), torch.arange(32, device=device).roll(16)

    def loss():
        points = F.normalize(torch.cat([model(x + 0.1 * torch.randn_like(x)) for _ in range(2)]))
        return F.cross_entropy((points @ points.T / 0.1).fill_diagonal_(-1e9), partners)

    return training_step(model, loss)


def flow(device):
    """Coupling layers with learnt mixing matrices."""
    layers, mixes = nn.ModuleList(mlp(2, 32, 4) for _ in range(4)), nn.ParameterList(torch.eye(4) for _ in range(4))
    parts, inputs = nn.ModuleList([layers, mixes]).to(device), torch.randn(32, 4, device=device)

    def loss():
        x, volume = inputs, 0.0
        for layer, mix in zip(layers, mixes, strict=True):
            kept, moved = (x @ mix).chunk(2, 1)
            scale, shift = layer(kept).chunk(2, 1)
            x = torch.cat([moved * scale.exp() + shift, kept], 1)
            volume = volume + scale.sum(1) + torch.linalg.slogdet(mix)[1]
        return (0.5 * x.pow(2).sum(1) - volume).mean()

    return training_step(parts, loss)


def sinkhorn(device):
    """Optimal transport, differentiated through its iterations."""
    model, (x, y) = mlp(4, 32, 4).to(device), torch.randn(2, 16, 4, device=device)

    def loss():
        cost = torch.cdist(model(x), y)
        kernel, right = (-cost).exp(), torch.ones(16, device=device)
        for _ in range(15):
            left = 1 / (kernel @ right)
            right = 1 / (kernel.T @ left)
        return (left[:, None] * kernel * right * cost).sum()

    return training_step(model, loss)


def reptile(device):
    """First-order meta-learning, which copies weights in and out."""
    model, x = mlp(1, 32, 32, 1).to(device), torch.randn(10, 1, device=device)
    inner = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        before = {name: each.clone() for name, each in model.state_dict().items()}
        for _ in range(4):
            inner.zero_grad()
            (model(x) - x.sin()).pow(2).mean().backward()
            inner.step()
        model.load_state_dict({name: before[name].lerp(each, 0.1) for name, each in model.state_dict().items()})

    return step


def accumulated(device):
    """Four small batches under autocast and reentrant checkpoints, for one update."""
    blocks = nn.ModuleList(mlp(32, 64, 32, activation=nn.GELU) for _ in range(2)).to(device)
    optimizer, batches = torch.optim.AdamW(blocks.parameters()), torch.randn(4, 8, 32, device=device)

    def step():
        for batch in batches:
            x = batch.clone().requires_grad_()
            with torch.autocast(device, torch.bfloat16):
                for block in blocks:
                    x = x + checkpoint(block, x, use_reentrant=True)
            F.mse_loss(x, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
