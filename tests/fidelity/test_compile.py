"""torch.compile makes the same graphs and numbers under gradsan, and the checks that it loses come back."""

import contextlib
import linecache

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import gradsan

pytestmark = pytest.mark.filterwarnings("ignore")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Everything(nn.Module):
    """Uses each part of PyTorch that gradsan patches."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = nn.Softmax(1)(self.norm(self.linear(x)).relu_())
        x = checkpoint(self.linear, Double.apply(x), use_reentrant=False)
        return x + x.data.mean() + torch.func.vmap(torch.func.grad(torch.sin))(x.detach().flatten()).sum()


class Breaks(Everything):
    def forward(self, x):
        x = self.linear(x).exp()
        x.register_hook(lambda gradient: gradient * 2)
        torch._dynamo.graph_break()
        x = x + torch.from_numpy(x.detach().numpy() * 2)
        self.calls.data = self.calls + 1
        return eager(self.norm, x).tanh()


@torch.compiler.disable
def eager(module, x):
    return module(x).relu_()


def train(kind, context, compile_step):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    counter = CompileCounterWithBackend("aot_eager")
    with context:
        model = kind()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        forward = model if compile_step else torch.compile(model, backend=counter)

        def step(x):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            (torch.compile(step, backend=counter) if compile_step else step)(torch.randn(6, 4))
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return (
        [parameter.tolist() for parameter in model.state_dict().values()],
        counter.frame_count,
        counter.op_count,
        breaks,
    )


@pytest.mark.parametrize(("kind", "compile_step"), [(Everything, False), (Breaks, False), (Everything, True)])
def test_no_added_graph_break_or_recompile(kind, compile_step):
    expected = train(kind, contextlib.nullcontext(), compile_step)
    watcher = gradsan.watch()
    assert train(kind, watcher, compile_step) == expected
    assert (watcher.findings, watcher.backwards) == ([], 3)


def test_a_compiled_write_is_named():
    torch._dynamo.reset()
    decay = torch.compile(lambda state: state.mul_(0.5).sum(), backend="aot_eager")
    weight, state = torch.ones(3, requires_grad=True), torch.full([3], 2.0)
    with gradsan.watch(keep_going=True) as watcher:
        loss = (weight * state).sum()
        decay(state)
        loss.backward()
    (finding,) = watcher.findings
    assert [site.line for site in finding.writes] == [decay.__wrapped__.__code__.co_firstlineno]
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_fault_inside_a_compiled_graph_is_named():
    torch._dynamo.reset()

    @torch.compile(backend="aot_eager")
    def faulty(x):
        y = x.exp()
        y += 1
        return y

    with gradsan.watch() as watcher, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        faulty(torch.ones(3, requires_grad=True)).sum().backward()
    (finding,) = watcher.findings
    assert linecache.getline(__file__, finding.writes[0].line).strip() == "y += 1"
