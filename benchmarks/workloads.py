"""Training steps to time. Each builder returns a function that runs one step."""

import numpy as np
import torch
from loops import agents, functions, higher_order, numerics, structures, untuned, updates
from loops.parts import training_step
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Recurrence(nn.Module):
    """An LSTM cell written by hand: many tiny ops."""

    def __init__(self, width):
        super().__init__()
        self.from_input = nn.Linear(width, 4 * width)
        self.from_state = nn.Linear(width, 4 * width)
        self.head = nn.Linear(width, 10)

    def forward(self, sequence):
        h = c = torch.zeros_like(sequence[:, 0])
        for x in sequence.unbind(1):
            i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        return self.head(h)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class Encoder(nn.Module):
    def __init__(self, width, depth, checkpointed):
        super().__init__()
        self.embed = nn.Embedding(100, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)
        self.checkpointed = checkpointed

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return self.head(x.mean(1))


def classify(model, inputs, device):
    model, inputs = model.to(device), inputs.to(device)
    labels = torch.randint(10, (len(inputs),), device=device)
    return training_step(model, lambda: F.cross_entropy(model(inputs), labels))


def rnn(device):
    return classify(Recurrence(32), torch.randn(8, 32, 32), device)


def residual_net(width, depth):
    blocks = [Residual(width) for _ in range(depth)]
    return nn.Sequential(nn.Conv2d(3, width, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def resnet(device, width=8, depth=4, batch=4, side=10):
    return classify(residual_net(width, depth), torch.randn(batch, 3, side, side), device)


def transformer(device, width=32, depth=2, batch=4, length=16, checkpointed=False):
    return classify(Encoder(width, depth, checkpointed), torch.randint(100, (batch, length)), device)


def numpy_batches(device, width=8, depth=4, batch=4, side=10):
    model = residual_net(width, depth).to(device)
    images = np.random.default_rng(0).standard_normal((batch, 3, side, side), dtype=np.float32)
    labels = np.arange(batch) % 10

    def loss():
        x, y = (torch.from_numpy(array.copy()).to(device) for array in (images, labels))
        return F.cross_entropy(model(x), y)

    return training_step(model, loss)


def hugging_face(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model, tokens = LlamaForCausalLM(config).to(device), torch.randint(100, (4, 16), device=device)
    return training_step(model, lambda: model(tokens, labels=tokens).loss)


def sized(build, **sizes):
    return lambda device: build(device, **sizes)


OP_BOUND = {
    "rnn-cell": rnn,
    "tiny-resnet": resnet,
    "tiny-transformer": transformer,
    "tiny-llama": hugging_face,
    "numpy-batches": numpy_batches,
    "checkpointed": sized(transformer, checkpointed=True),
    "reinforce": agents.reinforce,
    "long-rollout": sized(agents.reinforce, length=500),
    "spiking": functions.spiking,
    "hand-written-sgd": updates.hand_written_sgd,
    "gru-decoder": structures.gru_decoder,
    "ode-solver": numerics.ode_solver,
    "gradient-penalty": higher_order.gradient_penalty,
    "lora-checkpointed": functions.lora_checkpointed,
    "graph-net": structures.graph_net,
    "meta-learning": higher_order.meta_learning,
    "data-loader": agents.data_loader,
    "q-learning": agents.q_learning,
    "gan": updates.gan,
    "autoencoder": numerics.autoencoder,
    "physics-informed": higher_order.physics_informed,
    "language-model": structures.language_model,
    "kalman-filter": numerics.kalman_filter,
    "experts": structures.experts,
    "ppo": agents.ppo,
    "tree-net": structures.tree_net,
    "momentum-by-hand": updates.momentum_by_hand,
    "adversarial": updates.adversarial,
    "tagger": structures.tagger,
    "quantized": functions.quantized,
    "particles": numerics.particles,
    "diffusion": updates.diffusion,
    "gaussian-process": numerics.gaussian_process,
    "curve-fit": updates.curve_fit,
}
UNTUNED = {
    "actor-critic": untuned.actor_critic,
    "soft-actor-critic": untuned.soft_actor_critic,
    "adjoint-ode": untuned.adjoint_ode,
    "clipped-critic": untuned.clipped_critic,
    "attention-decoder": untuned.attention_decoder,
    "contrastive": untuned.contrastive,
    "flow": untuned.flow,
    "sinkhorn": untuned.sinkhorn,
    "reptile": untuned.reptile,
    "accumulated": untuned.accumulated,
}
COMPUTE_BOUND = {
    "transformer": sized(transformer, width=128, batch=8, length=64),
    "resnet": sized(resnet, width=48, batch=24, side=32),
    "numpy-resnet": sized(numpy_batches, width=48, batch=24, side=32),
    "checkpointed-transformer": sized(transformer, width=256, depth=4, batch=8, length=64, checkpointed=True),
}
# Large enough to keep a data-centre GPU busy, and too slow for a CPU.
GPU_BOUND = {
    "gpu-transformer": sized(transformer, width=1024, depth=6, batch=16, length=256),
    "gpu-resnet": sized(resnet, width=128, depth=12, batch=128, side=64),
}
WORKLOADS = OP_BOUND | UNTUNED | COMPUTE_BOUND | GPU_BOUND
