"""Loops over sequences, trees, graphs and experts."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F

from loops.parts import mlp, training_step


def gru_decoder(device):
    parts = nn.ModuleList([nn.Embedding(50, 32), nn.GRUCell(32, 32), nn.Linear(32, 50)]).to(device)
    embed, cell, head = parts
    tokens = torch.randint(50, (17, 8), device=device)

    def loss():
        state, total = torch.zeros(8, 32, device=device), 0.0
        for token, following in itertools.pairwise(tokens):
            state = cell(embed(token), state)
            total = total + F.cross_entropy(head(state), following)
        return total

    return training_step(parts, loss)


def language_model(device):
    """An LSTM with truncated backpropagation and clipped gradients."""
    parts = nn.ModuleList([nn.Embedding(60, 32), nn.LSTM(32, 64, 2, dropout=0.1), nn.Linear(64, 60)]).to(device)
    optimizer, tokens = torch.optim.SGD(parts.parameters(), 0.1), torch.randint(60, (21, 8), device=device)
    state = None

    def step():
        nonlocal state
        optimizer.zero_grad()
        outputs, state = parts[1](parts[0](tokens[:-1]), state)
        F.cross_entropy(parts[2](outputs).flatten(0, 1), tokens[1:].flatten()).backward()
        nn.utils.clip_grad_norm_(parts.parameters(), 0.25)
        optimizer.step()
        state = tuple(each.detach() for each in state)

    return step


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


def graph_net(device):
    """Message passing with `scatter_add_`."""
    layers = nn.ModuleList(mlp(64, 32, 32, activation=nn.ReLU) for _ in range(3)).to(device)
    features, labels = torch.randn(40, 32, device=device), torch.randint(32, (40,), device=device)
    source, target = torch.randint(40, (2, 160), device=device)

    def loss():
        x = features
        for layer in layers:
            messages = layer(torch.cat([x[source], x[target]], 1))
            summed = torch.zeros_like(x).scatter_add_(0, target[:, None].expand_as(messages), messages)
            degree = x.new_zeros(len(x)).index_add_(0, target, x.new_ones(len(target))).clamp_(min=1)
            x = x + summed / degree[:, None]
        return F.cross_entropy(x, labels)

    return training_step(layers, loss)


def experts(device):
    """A mixture of experts, each of which gets its own rows."""
    parts = nn.ModuleList([nn.Linear(32, 6), *(mlp(32, 64, 32, activation=nn.GELU) for _ in range(6))]).to(device)
    x = torch.randn(48, 32, device=device)

    def loss():
        shares, chosen = parts[0](x).softmax(1).topk(2)
        mixed = torch.zeros_like(x)
        for at, expert in enumerate(parts[1:]):
            rows, places = torch.where(chosen == at)
            mixed[rows] += shares[rows, places, None] * expert(x[rows])
        return F.mse_loss(mixed, x)

    return training_step(parts, loss)
