"""A pytest plugin that seeds each test, and notes its outcome and a digest of every gradient that it computes."""

import hashlib
import json
import os
import random
from functools import wraps
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

FOLDER = Path(os.environ["DIGESTS"])
RANK = int(os.environ.get("RANK", "0"))

tests = {}
running = {"backwards": 0, "digest": ""}


def note(*tensors):
    """Adds the tensors' bits to the running test's digest."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            with torch.no_grad():
                dense = tensor.to_local() if hasattr(tensor, "to_local") else tensor.detach().to_dense()
                try:
                    bits = (
                        dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
                    )
                except (RuntimeError, NotImplementedError):  # a tensor without memory, as under vmap
                    bits = repr(tensor.shape).encode()
            running["digest"] = hashlib.sha1(running["digest"].encode() + bits).hexdigest()


def leaves(roots):
    roots = [roots] if isinstance(roots, torch.Tensor) else roots
    nodes = [root.grad_fn for root in roots if getattr(root, "grad_fn", None)]
    seen = set(nodes)
    for node in nodes:
        fresh = list(dict.fromkeys(below for below, _ in node.next_functions if below and below not in seen))
        seen.update(fresh)
        nodes += fresh
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def pytest_configure():
    backward, grad = torch.autograd.backward, torch.autograd.grad

    @wraps(backward)
    def noted_backward(tensors, *arguments, **options):
        running["backwards"] += 1
        reached = leaves(tensors)
        backward(tensors, *arguments, **options)
        note(*(leaf.grad for leaf in reached))

    @wraps(grad)
    def noted_grad(*arguments, **options):
        running["backwards"] += 1
        gradients = grad(*arguments, **options)
        note(*gradients)
        return gradients

    torch.autograd.backward, torch.autograd.grad = noted_backward, noted_grad
    if "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method=(FOLDER / "store").as_uri(), rank=RANK, world_size=size)
    seed()


def seed():
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global running
    running = tests[item.nodeid] = {"outcome": "passed", "backwards": 0, "digest": "", "findings": []}
    seed()


def pytest_runtest_logreport(report):
    if not report.passed:
        running["outcome"] = report.outcome
    if hasattr(report, "gradsan"):
        running["findings"] += [finding["code"] for finding in json.loads(report.gradsan)["findings"]]


def pytest_sessionfinish():
    (FOLDER / f"{RANK}.json").write_text(json.dumps(tests))
    if dist.is_initialized():
        dist.destroy_process_group()
