"""What the loops are built from."""

import itertools

import torch
from torch import nn


def training_step(model, loss):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def mlp(*widths, activation=nn.Tanh):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
