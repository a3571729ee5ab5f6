"""Each way to overwrite what backward needs: its code, its lines, and the right gradient under `keep_going`.

A program's `# write` lines are the ones to name. Leaving them out, or putting what follows `->` in their place, gives
the right gradient of `x`.
"""

import re

import devices
import pytest
import torch

import gradsan

pytestmark = pytest.mark.filterwarnings("ignore")
PRELUDE = """\
import copy, threading, numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
x = torch.randn(4, 4).to(device).requires_grad_()
w = torch.randn(4, 4).to(device)
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
"""
MARK = re.compile(r"^( *).*# write(?: -> (.*))?$", re.MULTILINE)

FAULTS = {
    "out-argument/into a saved result": """
y = x.sigmoid()
with torch.no_grad():
    torch.mul(w, 2, out=y)  # write
y.sum().backward()""",
    "overwritten-input/saved by the op that writes": """
y = x + 1
y *= y  # write -> y = y * y
y.sum().backward()""",
    "overwritten-input/foreach": """
loss = (x * w).sum()
torch._foreach_mul_([w.clone(), w], 2.0)  # write
loss.backward()""",
    "overwritten-input/in inference mode": """
loss = (x * w).sum()
with torch.inference_mode():
    w.add_(1)  # write
loss.backward()""",
    "overwritten-input/in another thread": """
def update():
    w.add_(1)  # write
loss = (x * w).sum()
thread = threading.Thread(target=update)
thread.start(); thread.join()
loss.backward()""",
    "overwritten-input/needed only by the second derivative": """
(slope,) = torch.autograd.grad((x * x * w.clone()).sum(), x, create_graph=True)
loss = (slope * w).sum()
w.zero_()  # write
loss.backward()""",
    "overwritten-input/by a custom operator": """
@torch.library.custom_op("gradsan_faults::bump", mutates_args=["t"])
def bump(t: torch.Tensor) -> None:
    t.add_(1)
loss = (x * w).sum()
bump(w)  # write
loss.backward()""",
    "overwritten-input/in TorchScript": """
bump = torch.jit.CompilationUnit("def bump(t):\\n    return t.add_(1)\\n").bump
loss = (x * w).sum()
bump(w)  # write
loss.backward()""",
    "overwritten-input/sparse": """
sparse = w.to_sparse()
loss = torch.sparse.mm(sparse, x).sum()
sparse.mul_(2)  # write
loss.backward()""",
    "overwritten-input/subclass": """
class Tagged(torch.Tensor): pass
w = w.as_subclass(Tagged)
loss = (x * w).sum()
w += 1  # write
loss.backward()""",
    "overwritten-input/wrapper subclass": """
from torch.testing._internal.two_tensor import TwoTensor
leaf, other = TwoTensor(x.detach(), x.detach() + 1).requires_grad_(), TwoTensor(w, w + 1)
loss = (leaf * other).sum()
other.add_(1)  # write
loss.backward()
x.grad = leaf.grad.b""",
    "overwritten-input/given other storage": """
loss = (x * w).sum()
w.set_(w.new_ones(2))  # write
loss.backward()""",
    "overwritten-input/input of a checkpoint": """
hidden = x * 2
loss = checkpoint(torch.sin, hidden, use_reentrant=False).sum()
hidden += 1  # write
loss.backward()""",
    "overwritten-input/a .grad that a later backward adds to": """
net(w).sum().backward()
loss = (x * net[0].weight.grad).sum()
net(w).sum().backward()  # write
loss.backward()""",
    "inplace-flag/function": """
y = x.tanh()
z = F.relu(y, inplace=True)  # write -> z = F.relu(y)
z.sum().backward()""",
    "inplace-flag/inside a reentrant checkpoint": """
block = nn.Sequential(nn.Sigmoid(), nn.ELU(inplace=True))
y = checkpoint(block, x, use_reentrant=True)  # write -> y = F.elu(x.sigmoid())
y.sum().backward()""",
    "step-before-backward/with a closure": """
optimizer = torch.optim.SGD(net.parameters(), lr=1)
loss = net(x).sum()
optimizer.step(lambda: net(w).sum().backward())  # write
loss.backward()""",
    "step-before-backward/an optimizer of the program's own": """
class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 1  # write
optimizer = Descent(net.parameters(), {})
loss = net(x).sum()
optimizer.step()
loss.backward()""",
    "parameter-update/in a hook during an earlier backward": """
def descend(parameter):
    parameter.detach().sub_(parameter.grad)  # write
net[2].weight.register_post_accumulate_grad_hook(descend)
loss = net(x).sum()
net(w).sum().backward()
loss.backward()""",
    "data-write/saved through .data": """
loss = (x * w.data).sum()
w.add_(1)  # write
loss.backward()""",
    "data-write/only the line that reached the saved rows": """
loss = (x[:2] * w[:2]).sum()
w.data[3] = 0
w.data[1] = 0  # write
loss.backward()""",
    "data-write/cpu: read by NumPy in a custom backward": """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, by):
        ctx.save_for_backward(by)
        return t * by
    @staticmethod
    def backward(ctx, gradient): return torch.from_numpy(gradient.numpy() * ctx.saved_tensors[0].numpy()), None
loss = Scale.apply(x, w).sum()
w.data.mul_(2)  # write
loss.backward()""",
    "data-write/read by a custom backward for a side effect": """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, by):
        ctx.save_for_backward(by)
        return t * by
    @staticmethod
    def backward(ctx, gradient):
        x.grad.add_(gradient * ctx.saved_tensors[0])
        return None, None
x.grad = torch.zeros_like(x)
loss = Scale.apply(x, w).sum()
w.data.mul_(2)  # write
loss.backward()""",
    "data-write/indices": """
rows = torch.tensor([0, 0, 1]).to(device)
loss = x[rows].sum()
rows.data.add_(1)  # write
loss.backward()""",
    "data-rebind/an activation": """
hidden = x * 2
loss = hidden.sin().sum()
hidden.data = hidden.data.round()  # write
loss.backward()""",
    "data-rebind/inside torch": """
norm = nn.LayerNorm(4).to(device)
loss = norm(x).sin().sum()
nn.utils.vector_to_parameters(w.flatten(), norm.parameters())  # write
loss.backward()""",
    "untracked-alias/set_": """
alias = w.new_empty(0).set_(w.untyped_storage(), 0, (4, 4))
loss = (x * w).sum()
alias.zero_()  # write
loss.backward()""",
    "untracked-alias/through the storage": """
loss = (x * w).sum()
w.untyped_storage().fill_(0)  # write
loss.backward()""",
    "untracked-alias/cpu: apply_": """
loss = (x * w).sum()
w.apply_(abs)  # write
loss.backward()""",
    "fused-step/AdamW": """
net(w).sum().backward()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, fused=True)
loss = net(x).sum()
optimizer.step()  # write
loss.backward()""",
    "fused-step/cpu: through a raw pointer": """
import ctypes
class Raw(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            ctypes.memset(parameter.data_ptr(), 0, parameter.nbytes)
net(w).sum().backward()
optimizer = Raw(net.parameters(), {})
loss = net(x).sum()
optimizer.step()  # write
loss.backward()""",
    "step-before-backward/inside an optimizer that wraps another": """
class Wrapper(torch.optim.Optimizer):
    def step(self):
        inner.step()  # write
net(w).sum().backward()
inner, optimizer = torch.optim.SGD(net.parameters(), lr=1), Wrapper(net.parameters(), {})
loss = net(x).sum()
optimizer.step()
loss.backward()""",
    "data-write/after a step that raised": """
def fail(): raise KeyError
class Failing(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self): fail()
loss = (x * w).sum()
for optimizer in (torch.optim.SparseAdam(net.parameters()), Failing(net.parameters(), {})):
    net[0].weight.grad = w * 1
    try: optimizer.step()
    except (RuntimeError, KeyError): pass
w.data.mul_(2)  # write
loss.backward()""",
    "data-write/by copy_": """
loss = (x * w).sum()
w.data.copy_(w + 1)  # write
loss.backward()""",
    "data-write/by an op that only calls fill_": """
loss = (x * w).sum()
w.data.fill_diagonal_(5)  # write
loss.backward()""",
    "untracked-alias/by torch.ops, which the first steps use too": """
loss = (x * w).sum()
torch.ops.aten.zero_.default(w.data)  # write
loss.backward()""",
    "data-write/under no_grad, of what was saved inside it": """
with torch.no_grad():
    with torch.enable_grad():
        loss = (x * w).sum()
    w.data.fill_(2)  # write
loss.backward()""",
    "checkpoint-state/a scripted layer's weight": """
block = nn.Sequential(torch.jit.script(net), nn.Tanh())
loss = checkpoint(block, x, use_reentrant=True).sum()
next(net.parameters()).data.mul_(2)  # write
loss.backward()""",
    "checkpoint-state/eval() before backward": """
block = nn.Sequential(net, nn.Dropout(0.5))
loss = checkpoint(block, x, use_reentrant=True).square().sum()
block.eval()  # write
loss.backward()""",
    "checkpoint-state/train() before backward, with a module that branches on it": """
class Doubling(nn.Module):
    def forward(self, t): return (t * 2 if self.training else t * 3).sin()
block = Doubling().eval()
loss = checkpoint(block, x, use_reentrant=False).sum()
block.train()  # write
loss.backward()""",
    "numpy-write/cpu: an array made before the save": """
array = w.numpy()
loss = (x * w).sum()
array *= 2  # write
loss.backward()""",
    "numpy-write/cpu: an array made after the save": """
y = x.sigmoid()
array = np.asarray(y.detach())
np.random.default_rng(0).shuffle(array)  # write
y.sum().backward()""",
    "numpy-write/cpu: DLPack": """
loss = (x * w).sum()
alias = torch.from_dlpack(w)
alias += 1  # write
loss.backward()""",
    "numpy-write/cpu: a large batch": """
batch = np.ones((1 << 19, 4), np.float32)
loss = (torch.from_numpy(batch) @ x).mean()
batch[:] = 2  # write
loss.backward()""",
    "numpy-write/cpu: under offloading": """
array = np.ones((4, 4), np.float32)
with torch.autograd.graph.save_on_cpu():
    loss = (x * torch.as_tensor(array)).sum()
array[0] = 5  # write
loss.backward()""",
    "numpy-write/cpu: first met late": """
array = np.ones((4, 4), np.float32)
for step in range(9):
    loss = (x * torch.from_numpy(array)).sum()
    if step >= 6:
        array[0] += 1  # write
    loss.backward()
    array[0] = 1""",
    "batchnorm-statistics/cpu: CUDA keeps its own copy of them": """
mean, variance = w.new_zeros(4), w.new_ones(4)
loss = F.batch_norm(x[..., None], mean, variance, w[0], w[1]).square().sum()
F.batch_norm(w, mean, variance, training=True)  # write
loss.backward()""",
    "hooked-save/a hook that keeps an alias in an object": """
class Box:
    def __init__(self, tensor): self.tensor = tensor.detach()
with torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.tensor):
    y = x.exp()
y += 1  # write
y.sum().backward()""",
    "checkpoint-write/after an activation": """
def block(t):
    y = t.sigmoid()
    y += 1  # write -> y = y + 1
    return y.sin()
checkpoint(block, x, use_reentrant=False).sum().backward()""",
    "checkpoint-state/a bias, which no op saves": """
loss = checkpoint(net, x, use_reentrant=False).sum()
net[0].bias.data.add_(1)  # write
loss.backward()""",
    "checkpoint-state/a keyword argument, with dropout": """
def block(t, shift): return F.dropout(t + shift, 0.5).sin()
loss = checkpoint(block, x, shift=w, use_reentrant=False).sum()
w.add_(1)  # write
loss.backward()""",
    "checkpoint-state/inside a cache object": """
class Cache: pass
cache = Cache(); cache.keys = [w]
loss = checkpoint(lambda t, c: (t @ c.keys[0]).sin(), x, cache, use_reentrant=True).sum()
cache.keys[0][1] = 0  # write
loss.backward()""",
    "checkpoint-state/written by the checkpoint itself": """
def block(t):
    scale = w * 1
    w.add_(1)  # write
    return (t * scale).sin()
checkpoint(block, x, use_reentrant=True).sum().backward()""",
    "checkpoint-state/an attribute given another tensor": """
class Masked(nn.Module):
    def __init__(self): super().__init__(); self.mask = w
    def forward(self, t): return (t * self.mask).sin()
masked = Masked()
loss = checkpoint(masked, x, use_reentrant=False).sum()
masked.mask = w + 1  # write
loss.backward()""",
    "checkpoint-state/a loop variable": """
def forward(h):
    for layer in (net[0], net[2]):  # write -> for layer in [net]:
        h = checkpoint(lambda t: layer(t).tanh() if layer is not net else net(t).tanh(), h, use_reentrant=False)
    return h
forward(x).sum().backward()""",
    "ctx-attribute/in a tuple": """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t, by):
        ctx.kept = (by, 1)
        return t * by
    @staticmethod
    def backward(ctx, gradient): return gradient * ctx.kept[0], None
loss = Scale.apply(x, w).sum()
w.mul_(2)  # write
loss.backward()""",
    "shared-gradient/a tensor hook on a residual branch": """
def hook(gradient):
    gradient *= 2  # write -> return gradient * 2
hidden = x.sin()
branch = hidden.cos()
branch.register_hook(hook)
(hidden + branch).exp().sum().backward()""",
    "shared-gradient/through a view": """
def hook(gradient):
    return gradient.mul_(2)  # write -> return gradient * 2
other, branch = x.sin().flatten(), x.cos()
branch.register_hook(hook)
(other + branch.flatten()).exp().sum().backward()""",
    "shared-gradient/a module's hook": """
def hook(module, gradients):
    gradients[0].neg_()  # write -> return (-gradients[0],)
net.register_full_backward_pre_hook(hook)
hidden = x.sin()
(hidden + net(hidden)).exp().sum().backward()""",
}


def execute(project, name, source, device):
    scope = {"__name__": "program", "device": device}
    exec(compile(source, project.write(name, source), "exec"), scope)
    return scope["x"].grad


@devices.each
@pytest.mark.parametrize("case", FAULTS)
@pytest.mark.parametrize("steps_before", [0, 4])
def test_fault(case, device, steps_before, project):
    code, _, description = case.partition("/")
    if device != "cpu" and description.startswith("cpu:"):
        pytest.skip("memory on the CPU only")
    if device == "toy" and "sparse" in description:
        pytest.skip("the stand-in has only dense tensors")
    if "scripted" in description and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    if steps_before and (code == "numpy-write" or ".grad that" in description):
        pytest.skip("its line is looked for in the first steps, and then only once it recurs")
    first = "torch.ops.aten.zero_(w.clone())" if "torch.ops" in description else "w.clone()"
    source = PRELUDE + f"for _ in range({steps_before}): {first}.requires_grad_().sum().backward()" + FAULTS[case]
    right = execute(project, "right.py", MARK.sub(lambda line: line[1] + (line[2] or "pass"), source), device)
    with gradsan.watch(keep_going=True) as watcher:
        got = execute(project, "faulty.py", source, device)
    marked = {number for number, line in enumerate(source.splitlines(), 1) if MARK.match(line)}
    assert [finding.code for finding in watcher.findings] == [code]
    assert {site.line for site in watcher.findings[0].writes} == marked
    assert "gradsan" not in watcher.findings[0].notes
    torch.testing.assert_close(got, right)
    with pytest.raises(gradsan.InplaceError) as raised, gradsan.watch():
        execute(project, "faulty.py", source, device)
    assert {site.line for site in raised.value.findings[0].writes} == marked
