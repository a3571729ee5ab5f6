"""Under Lightning, Accelerate and the Hugging Face Trainer."""

import contextlib
import linecache

import pytest
import torch
from torch import nn

import gradsan

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("trainers")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1))


def fit(training_step, automatic):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), automatic

        def training_step(self, batch):
            return training_step(self, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(
        model := Model(), torch.utils.data.DataLoader(torch.randn(18, 4), 6)
    )
    return model


def with_lightning():
    return fit(lambda model, batch: model.net(batch).square().mean(), automatic=True)


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for batch in torch.randn(4, 6, 4):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_the_trainer():
    import transformers

    if not transformers.is_torch_available():
        pytest.skip("transformers needs a newer PyTorch")
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2))
    options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "gradient_checkpointing": True}
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (16, 5))]
    transformers.Trainer(
        model, transformers.TrainingArguments(".", max_steps=2, **options), train_dataset=examples
    ).train()
    return model


@pytest.mark.parametrize("train", [with_lightning, with_accelerate, with_the_trainer])
def test_same_bits_and_no_finding(train, project):
    expected = train().state_dict()
    with gradsan.watch() as watcher:
        got = train().state_dict()
    assert watcher.backwards > 1
    assert watcher.findings == []
    assert all(map(torch.equal, got.values(), expected.values()))


def written(watcher):
    return [[linecache.getline(site.file, site.line).strip() for site in each.writes] for each in watcher.findings]


def test_a_write_in_a_training_step_is_not_put_on_the_optimizer_that_runs_it(project):
    def training_step(model, batch):
        scores = model.net(batch).sigmoid()
        scores *= 2
        return scores.mean()

    with contextlib.suppress(gradsan.InplaceError), gradsan.watch() as watcher:
        fit(training_step, automatic=True)
    assert (watcher.findings[0].code, written(watcher)) == ("overwritten-output", [["scores *= 2"]])


def test_each_line_that_steps_through_a_wrapper_is_named(project):
    def training_step(model, batch):
        first = second = model.optimizers()
        losses = [model.net(batch).mean() for _ in range(3)]
        model.manual_backward(losses[0])
        first.step()
        model.manual_backward(losses[1])
        second.step()
        model.manual_backward(losses[2])

    with gradsan.watch(keep_going=True) as watcher:
        fit(training_step, automatic=False)
    assert (watcher.findings[0].code, written(watcher)) == ("step-before-backward", [["first.step()", "second.step()"]])
