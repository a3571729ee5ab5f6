"""What the detector promises beside the line: when it stops, what it says, and what it leaves alone."""

import gc
import runpy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradsan


def train(model, update, steps, bad_step):
    for step in range(1, steps + 1):
        model.zero_grad()
        model(torch.ones(2, 3) * (step != bad_step)).square().sum(1).sqrt().sum().backward()
        update()


def by_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1e-6).step


def by_hand(model):
    @torch.no_grad()
    def update():
        for weight in model.parameters():
            weight -= 1e-6 * weight.grad

    return update


def by_rebinding(model):
    def update():
        for weight in model.parameters():
            weight.data = weight.data - 1e-6 * weight.grad

    return update


def by_foreach(model):
    weights = list(model.parameters())
    return torch.no_grad()(lambda: torch._foreach_add_(weights, [each.grad for each in weights], alpha=-1e-6))


def two_layers():
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 2, bias=False))


@pytest.mark.parametrize("updater", [by_optimizer, by_hand, by_rebinding, by_foreach])
def test_a_late_nan_is_explained_and_the_weights_survive(updater):
    model = two_layers()
    with pytest.raises(gradsan.NonFiniteError) as caught, gradsan.watch():
        train(model, updater(model), 400, 300)
    (finding,) = caught.value.findings
    assert finding.message == "`sqrt` of 0 in 2 of 2 elements has an infinite slope"
    assert (finding.code, finding.causes[0].op, finding.confidence) == ("nan-gradient", "sqrt", "observed")
    assert finding.notes["when"] == "at step 300, with a finite loss"
    assert finding.notes["reached"] == "the gradients of `model.0.weight`, `model.1.weight`"
    assert "help: add an epsilon inside the root" in str(caught.value)
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("updater", [by_optimizer, by_hand])
def test_keep_going_reports_once_and_trains_as_pytorch_does(updater):
    model = two_layers()
    with gradsan.watch(keep_going=True) as watcher:
        train(model, updater(model), 20, 6)
    assert [finding.code for finding in watcher.findings] == ["nan-gradient"]
    assert all(weight.isnan().all() for weight in model.parameters())


def test_divergence_blames_no_line():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    with pytest.raises(gradsan.NonFiniteError) as caught, gradsan.watch():
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
            optimizer.step()
    (finding,) = caught.value.findings
    assert (finding.code, finding.causes) == ("diverged", [])


def test_a_run_whose_every_step_is_skipped_is_stopped():
    model = two_layers()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    with pytest.raises(gradsan.NonFiniteError) as caught, gradsan.watch():
        for _ in range(1000):
            optimizer.zero_grad()
            scaler.scale(model(torch.zeros(3)).square().sum().sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert caught.value.findings[0].notes["lasted"] == "100 steps in a row"


def test_gradients_that_go_bad_after_backward_blame_no_op():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(gradsan.NonFiniteError) as caught, gradsan.watch():
        weight.square().sum().backward()
        weight.grad /= weight.grad.norm()
        optimizer.step()
    (finding,) = caught.value.findings
    assert (finding.code, finding.confidence) == ("nan-update", "low")
    assert weight.isfinite().all()


def test_a_detector_that_is_not_selected_does_nothing():
    model, watcher = two_layers(), gradsan.watch()
    watcher.config = replace(watcher.config, select=("inplace",))
    with watcher:
        train(model, by_optimizer(model), 3, 2)
    assert not watcher.findings


def test_nothing_is_kept_alive_after_a_harmless_nan():
    with gradsan.watch():
        model = two_layers()
        train(model, lambda: None, 6, 6)
        known = [weakref.ref(each) for each in (model, *model.parameters(), model[0].weight.untyped_storage())]
        del model
        gc.collect()
        assert [each() for each in known] == [None] * 4


def test_the_programs_own_mode_sees_no_op_of_the_checks():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op) if "detach" not in str(op) else None
            return op(*args, **kwargs or {})

    def recorded():
        seen.clear()
        model = two_layers()
        with Recorder():
            train(model, lambda: None, 6, 5)
        return list(seen)

    seen = []
    with gradsan.watch():
        watched = recorded()
    assert watched == recorded()


def test_a_chain_too_long_to_follow_gives_its_earliest_bad_save():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(gradsan.NonFiniteError) as caught, gradsan.watch():
        value = (weight - 1).sqrt()
        for _ in range(60_000):
            value = value.tanh()
        value.backward()
        optimizer.step()
    (finding,) = caught.value.findings
    with open(__file__) as own:
        assert "sqrt()" in own.readlines()[finding.causes[0].line - 1]
    assert finding.confidence == "medium"


def message_of(program, error=gradsan.NonFiniteError):
    with pytest.raises(error), gradsan.watch() as watcher:
        program()
    assert not watcher.blind_spots
    (finding,) = watcher.findings
    return finding.message, finding


def check_by_distribution(probabilities):
    torch.distributions.Categorical(probabilities, validate_args=True)  # compiling turns the default off


def check_by_hand(probabilities):
    assert not probabilities.isnan().any()


@pytest.mark.parametrize("check", [check_by_distribution, lambda p: p.multinomial(1), check_by_hand])
def test_a_nan_that_is_rejected_before_backward_is_explained_in_that_error(check):
    def program():
        weights = nn.Linear(3, 2)(torch.ones(3)).exp() * torch.zeros(2)
        check(weights / weights.sum())

    message, finding = message_of(program, (ValueError, RuntimeError, AssertionError))
    assert (message, finding.causes[0].op) == ("a division by 0 is not finite", "div")


def test_an_error_about_something_else_is_not_blamed_on_a_masked_nan():
    with pytest.raises(IndexError), gradsan.watch() as watcher:
        roots = nn.Parameter(-torch.ones(2)).sqrt()
        roots[2]
    assert not watcher.findings


def test_a_function_whose_backward_makes_the_nan_is_named_with_certainty():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            decay = (-25 * ctx.saved_tensors[0]).exp()
            return gradient * decay / (decay + 1) ** 2

    def program():
        weight = nn.Parameter(torch.tensor([-5.0, 1.0]))
        Spike.apply(weight).sum().backward()
        torch.optim.SGD([weight]).step()

    message, finding = message_of(program)
    assert message == "the backward of `Spike` turns a finite gradient into NaN in 1 of 2 elements"
    assert (finding.confidence, "its `backward`" in finding.fixes[0].title) == ("observed", True)


def test_accumulated_backward_calls_are_not_counted_as_steps():
    model, calls = two_layers(), iter(range(1, 99))
    step = by_optimizer(model)
    _, finding = message_of(lambda: train(model, lambda: next(calls) % 2 or step(), 20, 10))
    assert finding.notes["when"] == "at backward 10, after 4 updates, with a finite loss"


def test_the_maker_of_bad_data_is_found_in_an_imported_module(project, monkeypatch):
    project.write("constant_table.py", "import torch\ndef load():\n    x = torch.ones(4, 3)\n    return x / x.var(0)\n")
    main = """
    import torch
    from constant_table import load
    model = torch.nn.Linear(3, 1)
    model(load()).square().sum().backward()
    torch.optim.SGD(model.parameters()).step()
    """
    monkeypatch.syspath_prepend(Path(file := project.write("main.py", main)).parent)
    _, finding = message_of(lambda: runpy.run_path(file))
    assert (Path(finding.causes[0].file).name, finding.causes[0].line) == ("constant_table.py", 4)


@pytest.mark.parametrize("op", [torch.tanh, torch.sqrt])
def test_a_deep_graph_is_freed_on_a_small_stack(op):
    def program():
        for _ in range(2):
            value = torch.ones(1, requires_grad=True)
            for _ in range(12_000):
                value = op(value) + 1
            value.backward()
        return value.isfinite().item()

    gc.collect()  # or else the small stack may get to free the faulty graph of an earlier test
    usual = threading.stack_size(1 << 20)
    try:
        with gradsan.watch(), ThreadPoolExecutor(1) as pool:
            assert pool.submit(program).result()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize(
    ("loss_of", "message"),
    [
        (lambda x: (x * 1e-30 + 0j).angle(), "the backward of `angle` turns a finite gradient into NaN"),
        (lambda x: 1 / (1 + (200 * x).exp()), "`exp` overflows float32, and spoils the gradient but not the loss"),
    ],
)
def test_the_headline_says_only_what_was_seen(loss_of, message):
    def program():
        weight = nn.Parameter(torch.ones(()))
        for step in range(8):
            loss_of(weight * (1 if step == 7 else 0)).backward()
        torch.optim.SGD([weight]).step()

    assert message_of(program)[0] == message


def test_gradients_that_cannot_be_read_are_a_blind_spot():
    with gradsan.watch() as watcher:
        nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn)).float().sum().backward()
    assert watcher.blind_spots == ["gradients that cannot be read were not checked for NaNs"]


def test_a_thread_leaves_the_gradients_of_another_alone():
    """Reading one while its own thread clears it would crash."""
    readers = set()

    class Noting(nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.get_ident())
            return super().grad

    weight = Noting(torch.ones(2))

    def faulty():
        model = two_layers()
        train(model, by_hand(model), 9, 8)

    with gradsan.watch(keep_going=True) as watcher, ThreadPoolExecutor(1) as pool:
        weight.sum().backward()
        pool.submit(faulty).result()
    assert readers == {threading.get_ident()}
    assert [finding.causes[0].op for finding in watcher.findings] == ["sqrt"]


@pytest.mark.parametrize(
    "as_input", [torch.Tensor.log_softmax, lambda logits, _: logits], ids=["log_softmax", "logits"]
)
def test_log_probabilities_as_the_target_of_kl_div(as_input):
    model = nn.Linear(3, 4)
    update = by_optimizer(model)
    with gradsan.watch(keep_going=True) as watcher:
        for _ in range(6):
            target = torch.randn(2, 4).log_softmax(1)
            nn.KLDivLoss(reduction="batchmean")(as_input(model(torch.ones(2, 3)), 1), target).backward()
            update()
    [finding] = watcher.findings
    assert (finding.code, finding.causes[0].op) == ("nan-forward", "kl_div")
    assert "log_target=True" in finding.fixes[0].title
