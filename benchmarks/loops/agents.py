"""Reinforcement learning, and other loops that are fed from NumPy."""

import copy
import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from loops.parts import mlp, training_step


def reinforce(device, length=32):
    """A rollout that feeds the policy one NumPy observation at a time."""
    policy, rng = mlp(4, 64, 2, activation=nn.ReLU).to(device), np.random.default_rng(0)

    def loss():
        state, terms = np.zeros(4, np.float32), []
        for _ in range(length):
            choice = torch.distributions.Categorical(policy(torch.from_numpy(state).to(device)).softmax(-1))
            action = choice.sample()
            terms.append(choice.log_prob(action))
            state = (0.9 * state + action.item() - rng.random(4)).astype(np.float32)
        return -(torch.stack(terms) * torch.linspace(1, 0, length, device=device)).sum()

    return training_step(policy, loss)


def q_learning(device):
    """A replay buffer in NumPy, and a target network that follows through `.data`."""
    online, rng = mlp(8, 64, 64, 4, activation=nn.ReLU).to(device), np.random.default_rng(0)
    target, replay = copy.deepcopy(online), rng.standard_normal((3, 1000, 8), dtype=np.float32)

    def loss():
        before, extras, after = (torch.as_tensor(each, device=device) for each in replay[:, rng.choice(1000, 32)])
        with torch.no_grad():
            wanted = extras[:, 0] + 0.99 * target(after).max(1).values
        return F.smooth_l1_loss(online(before).gather(1, extras[:, 1:5].argmax(1, keepdim=True))[:, 0], wanted)

    learn = training_step(online, loss)

    def step():
        learn()
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.copy_(0.995 * slow.data + 0.005 * fast.data)

    return step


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


def data_loader(device):
    """Rows of NumPy arrays, collated by a DataLoader."""
    model, rng = mlp(20, 64, 64, 3, activation=nn.ReLU).to(device), np.random.default_rng(0)
    rows = list(zip(rng.standard_normal((512, 20), dtype=np.float32), rng.integers(3, size=512), strict=True))
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(rows, batch_size=32, shuffle=True)))

    def loss():
        x, y = next(batches)
        return F.cross_entropy(model(x.to(device)), y.to(device))

    return training_step(model, loss)
