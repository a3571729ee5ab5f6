"""When a watch stops the program, what it keeps, and `freeze`."""

import gc
import linecache
import sys
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsan
from gradsan.engine import compat
from gradsan.engine.adapters import kernels
from gradsan.model.errors import PYTORCH_SENTENCE
from gradsan.settings import Settings
from gradsan.watching.watcher import session


def text(site):
    return linecache.getline(site.file, site.line).strip()


def two_faults(x):
    first, second = x.exp(), x.tanh()
    first += 1
    second.mul_(2)
    return (first + second).sum()


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 4).requires_grad_()


@pytest.fixture
def copied():
    """Bytes of copies since the test began."""
    torch.ones(1, requires_grad=True).backward()  # until the next backward, PyTorch may hold an earlier one that failed
    gc.collect()
    before = session().saves.budget.used
    return lambda: session().saves.budget.used - before


def test_one_backward_gives_all_its_faults_and_then_stops(x):
    with pytest.raises(RuntimeError, match=f"^{PYTORCH_SENTENCE}") as raised, gradsan.watch() as watcher:
        two_faults(x).backward()
    assert isinstance(raised.value, gradsan.InplaceError)
    assert [text(finding.writes[0]) for finding in watcher.findings] == ["first += 1", "second.mul_(2)"]
    assert "first += 1" in str(raised.value)


def test_keep_going_reports_each_fault_once(x):
    told = []
    with gradsan.Watcher(Settings(keep_going=True), on_finding=told.append) as watcher:
        for _ in range(5):
            two_faults(x).backward()
    assert [finding.count for finding in watcher.findings] == [5, 5]
    assert told == watcher.findings


def test_keep_going_stops_rather_than_pass_the_memory_limit(copied):
    x = torch.ones(1 << 18, requires_grad=True)
    watcher = gradsan.Watcher(Settings(keep_going=True, copy_limit=3 << 19))
    with pytest.raises(gradsan.InplaceError, match=r"memory limit for copies, 1\.5 MiB"), watcher:
        loss = two_faults(x)
        assert copied() == 1 << 20
        loss.backward()
    assert len(watcher.findings) == 2


def test_a_large_silent_fault_is_found_without_a_copy(copied):
    x, table = torch.ones(1 << 22, requires_grad=True), torch.arange(1 << 22).float()
    with pytest.raises(gradsan.InplaceError), gradsan.watch() as watcher:
        loss = (x * table).sum()
        table.data[[7, 8]] = table[[8, 7]]
        assert copied() == 0
        loss.backward()
    assert watcher.findings[0].silent


def test_a_large_write_that_is_undone_or_unread_is_no_fault():
    x = torch.ones(1, 1, 1 << 22, requires_grad=True)
    with gradsan.watch() as watcher:
        undone, unread = x.exp(), x * 2
        loss = undone.sum() + nn.functional.avg_pool1d(unread, 2).sum()
        undone.data.neg_().neg_()
        unread.data.zero_()
        loss.backward()
    assert watcher.findings == []


def test_graphs_that_are_kept_do_not_pile_up_copies(copied):
    model, kept = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradsan.watch():
        for _ in range(6):
            kept.append(model(torch.ones(1, 4)))
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
        assert copied() <= 8 << 20


@pytest.mark.parametrize("train", [True, False])
def test_memory_is_flat(train):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def held_after(steps):
        for _ in range(steps):
            loss = (model(torch.from_numpy(np.eye(4, dtype=np.float32))) + model(torch.eye(4))).sum()
            if train:
                optimizer.zero_grad()
                loss.square().backward()
                optimizer.step()
        session().saves.file_pending()
        gc.collect()
        sys._clear_type_cache()  # it holds thousands of the names that C++ looks up
        return tracemalloc.get_traced_memory()[0]

    with gradsan.watch():
        for _ in range(3):  # the careful steps
            model(torch.eye(4)).sum().backward()
        held_after(3)
        tracemalloc.start()
        try:
            early, late = map(held_after, (100, 400))  # from one line, as each new one is remembered
        finally:
            tracemalloc.stop()
    assert late - early < 20_000


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_no_activation_and_its_weights_are_not_copied(reentrant, x, copied):
    layer, activations = nn.Linear(4, 4), []

    def block(t):
        hidden = layer(t).tanh()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return hidden.exp().sum()

    with gradsan.watch():
        loss = checkpoint(block, x, use_reentrant=reentrant)
        assert activations[0]() is None
        loss.backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        assert activations[1]() is None
        assert copied() == 0


def test_a_checkpoint_does_not_keep_what_its_module_logged(x):
    class Logs(nn.Module):
        def forward(self, t):
            self.entropy = t.exp().sum()
            return t.sin()

    module, logged = Logs(), []
    with gradsan.watch():
        for _ in range(3):
            checkpoint(module, x, use_reentrant=False).sum().backward()
            checkpoint(module, x, use_reentrant=False)
            logged.append(weakref.ref(module.entropy))
        assert [each() is None for each in logged] == [True, True, False]


def test_a_ctx_attribute_that_numpy_reads_stops_even_keep_going(x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.t = t.detach()
            return t * t

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.tensor(2 * ctx.t.numpy())

    with pytest.raises(gradsan.InplaceError, match="no right values"), gradsan.watch(keep_going=True) as watcher:
        hidden = x * 1
        loss = Square.apply(hidden).sum()
        hidden += 1
        loss.backward()
    assert [finding.code for finding in watcher.findings] == ["ctx-attribute"]


def test_a_weight_is_named_through_the_objects_that_hold_its_model(x):
    class Agent:
        def __init__(self):
            self.actor = nn.Sequential(nn.Linear(4, 4))

    with gradsan.watch(keep_going=True) as watcher:
        agents, unnamed = [Agent(), Agent()], {"key": nn.Sequential(nn.Linear(4, 4))}
        loss = agents[1].actor(x).sum() + unnamed["key"](x).sum()
        agents[1].actor.load_state_dict(agents[0].actor.state_dict())
        unnamed["key"][0].reset_parameters()
        loss.backward()
    assert [finding.tensor.name for finding in watcher.findings] == ["agents[1].actor.0.weight", "Sequential.0.weight"]


def test_a_fault_in_each_node_of_a_deep_graph_does_not_overflow_the_stack(x):
    def train():
        y = x
        for _ in range(20_000):
            y = y.tanh()
            y += 1
        y.sum().backward()

    with gradsan.watch(keep_going=True) as watcher:
        usual = threading.stack_size(1 << 20)
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(train).result()
        finally:
            threading.stack_size(usual)
    assert len(watcher.findings) == 1


def test_a_flag_that_is_set_after_construction_is_the_origin(x):
    with gradsan.watch(keep_going=True) as watcher:
        activation = nn.ELU()
        activation.inplace = True
        activation(x.tanh()).sum().backward()
    assert [text(site) for site in watcher.findings[0].origins] == ["activation.inplace = True"]


def test_a_program_that_catches_the_error_finds_what_pytorch_leaves():
    def attempt():
        early, late = (torch.ones(2, requires_grad=True) for _ in range(2))
        shared = early.sin()
        y = shared.exp()
        y += 1
        with pytest.raises(RuntimeError, match=PYTORCH_SENTENCE):
            (y.sum() + late.cos().sum()).backward()
        shared.sum().backward()  # the graph below the fault has not been freed
        return early.grad.tolist(), late.grad.tolist()

    plain = attempt()
    with gradsan.watch():
        assert attempt() == plain


def test_faults_that_a_stopped_backward_had_not_reached_are_named_if_it_needed_them(x):
    with pytest.raises(gradsan.InplaceError), gradsan.watch() as watcher:
        other = torch.ones(4, requires_grad=True).exp()
        silent, unread, raised = x.sigmoid(), x.relu(), x.tanh()
        loss = (other + silent + unread + raised).sum()
        other += 1
        silent.data.neg_()
        unread.data.mul_(2)
        raised += 1
        loss.backward(inputs=[x])
    assert [text(finding.writes[0]) for finding in watcher.findings] == ["silent.data.neg_()", "raised += 1"]


def test_a_weight_that_is_released_and_gathered_again_is_not_copied(x, copied):
    weight = nn.Parameter(torch.rand(4))
    with gradsan.watch(keep_going=True) as watcher:
        loss, shard = (x * weight).sum(), weight.detach().clone()
        weight.data = torch.empty(0)
        assert copied() == 0
        weight.data = shard
        loss.backward()
    assert (watcher.findings, x.grad.tolist()) == ([], shard.tolist())


def test_pinned_memory_is_not_taken_for_numpys(x, copied, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    with gradsan.watch():
        loss = (x * torch.frombuffer(bytearray(16), dtype=torch.float32)).sum()
        assert (copied(), loss.item()) == (0, 0)


def test_a_patch_target_that_has_gone_is_a_blind_spot(monkeypatch):
    monkeypatch.setattr(compat, "THREAD_START", compat.THREAD_START._replace(path="threading:Thread._gone"))
    with gradsan.watch() as watcher:
        assert watcher.blind_spots == ["new threads were not checked, as `threading.Thread._gone` is missing"]


def test_a_failure_inside_a_detector_is_told_and_stops_nothing(x):
    with gradsan.watch() as watcher:
        session().backward.starting.append(broken := lambda call: 1 / 0)
        x.sum().backward()
        session().backward.starting.remove(broken)
    assert "ZeroDivisionError" in watcher.blind_spots[0]


def test_silent_faults_in_a_graph_from_before_the_watch_are_a_blind_spot(x):
    loss = x.exp().sum()
    with gradsan.watch() as watcher:
        x.sin().sum().backward()
        assert watcher.blind_spots == []
        loss.backward()
    assert hasattr(torch._C._autograd.SavedTensor, "unpack_hook") == ("before the watch" in str(watcher.blind_spots))


def test_a_model_from_before_the_watch_still_names_its_constructor(project, x):
    source = "from torch import nn\nmodel = nn.Sequential(\n    nn.Tanh(),\n    nn.ReLU(inplace=True),\n)\n"
    source += "def step(x):\n    model(x).sum().backward()\n"
    exec(compile(source, project.write("model.py", source), "exec"), scope := {})
    with gradsan.watch(keep_going=True) as watcher:
        scope["step"](x)
    assert [(site.line, site.module) for site in watcher.findings[0].origins] == [(4, "model.1")]


def test_a_graph_from_before_the_watch_does_not_look_clean(x):
    loss = two_faults(x)
    with pytest.raises(RuntimeError, match=PYTORCH_SENTENCE), gradsan.watch() as watcher:
        loss.backward()
    assert [finding.code for finding in watcher.findings] == ["unknown-write"]


def test_a_graph_that_outlives_the_watch_is_still_checked(x):
    with gradsan.watch():
        y = x.exp()
    y += 1
    with pytest.raises(RuntimeError, match=PYTORCH_SENTENCE):
        y.sum().backward()


def test_under_torch_func_the_write_is_named_and_the_gap_is_stated(x):
    with pytest.raises(RuntimeError, match=PYTORCH_SENTENCE), gradsan.watch() as watcher:
        torch.func.grad(lambda t: t.exp().add_(1).sum())(x)
    assert "add_(1)" in text(watcher.findings[0].writes[0])
    assert "torch.func" in watcher.blind_spots[0]


def test_a_numpy_write_that_happens_once_and_late_is_reported_without_its_line(x):
    array = np.ones(4, np.float32)
    with pytest.raises(gradsan.InplaceError), gradsan.watch() as watcher:
        for step in range(6):
            loss = (x * torch.from_numpy(array)).sum()
            array += step == 4
            loss.backward()
    assert [(finding.code, finding.writes) for finding in watcher.findings] == [("numpy-write", [])]
    assert sys.gettrace() is None or "gradsan" not in sys.gettrace().__module__


def test_a_line_that_waits_is_not_accused_of_another_threads_numpy_write(x):
    array, go, done = np.ones(4, np.float32), threading.Event(), threading.Event()

    def refill():
        go.wait()
        array[:] = 2
        done.set()
        finish.wait()

    finish = threading.Event()
    with gradsan.watch(keep_going=True) as watcher, ThreadPoolExecutor(1) as pool:
        pool.submit(refill)
        loss = (x * torch.from_numpy(array)).sum()
        go.set()
        done.wait()
        finish.set()
        loss.backward()
    assert [(finding.code, finding.writes) for finding in watcher.findings] == [("numpy-write", [])]
    assert x.grad.tolist() == [1] * 4


def test_an_ignored_fault_behaves_as_on_plain_pytorch(x):
    def gradient():
        y = x.exp()
        y.data.mul_(2)
        return torch.autograd.grad(y.sum(), x)[0]

    with gradsan.Watcher(Settings(ignore=("data-write", "overwritten-output"))) as watcher:
        wrong = gradient()
        with pytest.raises(RuntimeError, match=PYTORCH_SENTENCE) as raised:
            two_faults(x).backward()
    assert torch.equal(wrong, gradient())
    assert (type(raised.value), watcher.findings) == (RuntimeError, [])


def test_a_failing_diagnosis_still_gives_the_lines(x, monkeypatch):
    monkeypatch.setattr("gradsan.detectors.inplace.capture.reporter.diagnose", lambda fault: 1 / 0)
    with pytest.raises(gradsan.InplaceError, match=r"first \+= 1"), gradsan.watch():
        two_faults(x).backward()


def test_a_pytorch_on_which_capture_fails_is_refused(monkeypatch):
    monkeypatch.setattr(kernels._Registry, "add", lambda *_: None)
    with pytest.raises(gradsan.GradsanError, match="cannot watch PyTorch"):
        gradsan.watch().start()
    monkeypatch.setattr(compat, "OLDEST_TORCH", "99.0")
    with pytest.raises(gradsan.GradsanError, match=r"needs PyTorch 99\.0 or later"):
        gradsan.watch().start()
    assert "data" not in vars(torch.Tensor)


def test_threads_that_watch_at_once_each_get_their_own_findings(x):
    both = threading.Barrier(2, timeout=30)

    def watched(faulty):
        both.wait()
        with gradsan.watch(keep_going=True) as watcher:
            both.wait()
            (two_faults(x) if faulty else x.sum()).backward()
            both.wait()
        return len(watcher.findings)

    for order in ([True, False], [False, True]):
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(watched, order)) == [2 * faulty for faulty in order]


def test_a_run_that_used_triton_says_what_was_not_checked(x, monkeypatch):
    class Fused(torch.autograd.Function):
        __module__ = "fused_kernels"
        forward = backward = staticmethod(lambda ctx, tensor: tensor.clone())

    module = types.ModuleType("fused_kernels")
    module.triton = types.ModuleType("triton")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with gradsan.watch() as watcher:
        Fused.apply(x).sum().backward()
    assert any("Triton" in sentence for sentence in watcher.blind_spots)


def test_the_innermost_watch_gets_the_findings(x):
    with gradsan.watch() as outer, gradsan.Watcher(replace(outer.config, keep_going=True)) as inner:
        two_faults(x).backward()
    assert (len(inner.findings), len(outer.findings)) == (2, 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t.view(2, 2)[0].zero_(),
        lambda t: t.data.__setitem__(1, 5),
        lambda t: setattr(t, "data", t + 1),
        lambda t: torch.add(t, 1, out=t),
    ],
)
def test_freeze_raises_at_the_write_and_before_it_lands(write):
    tensor = gradsan.freeze(torch.ones(4))
    try:
        with pytest.raises(gradsan.InplaceError, match=f"^{PYTORCH_SENTENCE}") as raised:
            write(tensor)
    finally:
        gradsan.thaw(tensor)
    assert tensor.tolist() == [1] * 4
    (finding,) = raised.value.findings
    assert (finding.writes[0].line, "freeze" in text(finding.origins[0])) == (write.__code__.co_firstlineno, True)
    write(tensor)
    assert "data" not in vars(torch.Tensor)


def test_freeze_catches_an_optimizer_and_lets_other_memory_be():
    layer, table = nn.Linear(2, 2), torch.zeros(2, 4)
    layer(torch.ones(2)).sum().backward()
    with gradsan.watch():
        frozen = [gradsan.freeze(layer.weight), gradsan.freeze(table[:, ::2])]
        table.data[:, 1::2] = 1
        with pytest.raises(gradsan.InplaceError):
            torch.optim.SGD(layer.parameters(), lr=1).step()
        for tensor in frozen:
            gradsan.thaw(tensor)
    with pytest.raises(TypeError, match="takes a tensor, not Linear"):
        gradsan.freeze(layer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_correct_step_never_waits_for_the_device():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1)).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(8, 4, device="cuda")
    with gradsan.watch():
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                kept = model(batch)
                (model(batch) + checkpoint(model, batch, use_reentrant=False)).sum().backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert kept.requires_grad


def test_a_large_graph_sets_off_no_full_collection_and_the_thresholds_come_back(x):
    usual = gc.get_threshold()
    with gradsan.watch():
        full = gc.get_stats()[2]["collections"]
        results = [x.exp() for _ in range(150_000)]
        assert gc.get_stats()[2]["collections"] <= full + 1  # one may have been due
        assert gc.get_threshold()[:2] == usual[:2]
        results.pop().sum().backward()
    assert gc.get_threshold() == usual


def test_a_refused_copy_is_explained_after_the_first_steps(x):
    with pytest.raises(RuntimeError, match="leaf Variable"), gradsan.watch() as watcher:
        for _ in range(5):
            x.sum().backward()
        x.zero_()
    assert [(finding.code, text(finding.writes[0])) for finding in watcher.findings] == [("leaf-write", "x.zero_()")]
