"""From a write that was refused, by PyTorch or because of `freeze`, to its finding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import makers, origins, spans
from gradsan.detectors.inplace.events import Refusal, WriteEvent
from gradsan.model.events import Frames
from gradsan.model.findings import Finding, Site, TensorInfo
from gradsan.source import syntax
from gradsan.source.sites import site_of


class _Kind(NamedTuple):
    headline: str
    why: str
    origins: Callable[[Refusal], list[Site]] = makers.source
    made: str = makers.SOURCE  # the label of an origin that the caller knows


def _hook(refusal: Refusal) -> list[Site]:
    return origins.sites_of(refusal.hooked_at, "this hook wraps the module's inputs and outputs in views")


def _transform(refusal: Refusal) -> list[Site]:
    """The layer that writes its own state, and the call that entered `torch.func`."""
    write, label = refusal.write, "the transform runs the function here"
    entries = (at for at, frame in enumerate(write.frames) if "/_functorch/" in frame.file.replace("\\", "/"))
    entry, written = site_of(write.frames[: next(entries, 0)], label=label), site_of(write.frames)
    sites = [entry] if entry and written and entry.place != written.place else []
    if write.modules and write.writer.layers and "Norm" in write.writer.layers[0]:
        sites[:0] = origins.constructor(write.modules[0], write.frames, "keeps running statistics in training mode")
    return sites


_LEAF = "autograd would have to give the leaf a history, and then could no longer fill its `.grad`"
_ORDER = "the result would depend on the order in which the elements are written"
_STALE = "a view is used after its base was written"
# By code, and by `Message.detail` where that changes what is true.
_KINDS: dict[Code | tuple[Code, str], _Kind] = {
    Code.LEAF_WRITE: _Kind(
        "{name}, a leaf that requires grad, is written with gradients on",
        _LEAF,
        partial(makers.source, label=makers.LEAF),
        makers.LEAF,
    ),
    Code.LEAF_VIEW_WRITE: _Kind("writing to {name} with gradients on would change a leaf that requires grad", _LEAF),
    Code.MULTI_OUTPUT_VIEW_WRITE: _Kind(
        "{name} comes from a call that returns several views, and is written in place",
        "the views share one node of the graph, which can't record a write to just one of them",
        makers.several_views,
        makers.SEVERAL_VIEWS,
    ),
    Code.HOOK_VIEW_WRITE: _Kind(
        "{name} is a view that a backward hook or a custom Function returned, and is written in place",
        "recording the write would drop the hook's or the Function's own backward from the graph",
    ),
    (Code.HOOK_VIEW_WRITE, "hook"): _Kind(
        "{name} has passed through a module's backward hook, and is written in place",
        "the hook passes it on as a view, and recording the write would drop the hook from the graph",
        _hook,
    ),
    Code.NO_GRAD_VIEW_WRITE: _Kind(
        "{name} is a view that was made with gradients off, and is written with them on",
        "autograd can't tell whether the write should reach the view's base in the graph",
        makers.view_without_grad,
        makers.UNDER_NO_GRAD,
    ),
    Code.VIEW_BASE_WRITE: _Kind(
        _STALE, "autograd must rebuild a view's history after a write, and can't for this view", makers.stale_view
    ),
    (Code.VIEW_BASE_WRITE, "pieces"): _Kind(
        _STALE,
        "autograd must rebuild a view's history after a write, and can't for a piece from `split`, `chunk` or `unbind`",
        makers.stale_view,
    ),
    (Code.VIEW_BASE_WRITE, "no_grad"): _Kind(
        _STALE,
        "autograd must rebuild a view's history after a write, and can't for one that was made with gradients off",
        makers.stale_view,
    ),
    Code.OVERLAPPING_WRITE: _Kind(
        "{name} is written, but shares memory with itself or with the values written", _ORDER, makers.expansion
    ),
    (Code.OVERLAPPING_WRITE, "itself"): _Kind(
        "{name} is written, but several of its elements are one memory location",
        "each of those elements would get a value of its own, and they have one place to keep it",
        makers.expansion,
        makers.EXPANDED,
    ),
    (Code.OVERLAPPING_WRITE, "source"): _Kind(
        "{name} is written from values that lie in the memory being written", _ORDER, lambda _: []
    ),
    Code.INFERENCE_WRITE: _Kind(
        "{name} was made under `inference_mode`, and is written outside it",
        "an inference tensor has no version, by which autograd would notice the write",
        makers.inference,
    ),
    Code.TRANSFORM_WRITE: _Kind(
        "{name} is written in place inside a `torch.func` transform",
        "the transform has no rule for this kind of write",
        _transform,
    ),
    (Code.TRANSFORM_WRITE, "captured"): _Kind(
        "{name} is written inside a `torch.func` transform, but comes from outside the transformed function",
        "a transformed function may write only its arguments and the tensors that it makes",
        _transform,
    ),
    (Code.TRANSFORM_WRITE, "unbatched"): _Kind(
        "{name} has no batch dimension under `vmap`, and is written with values that have one",
        "each sample would write its own values to the one tensor that all samples share",
        lambda refusal: _transform(refusal) if refusal.write.writer.layers else makers.source(refusal),
    ),
}


def origin_label(code: Code) -> str:
    return _KINDS[code].made


def of_code(code: Code, refusal: Refusal) -> Finding:
    kind, write = _KINDS.get((code, refusal.detail)) or _KINDS[code], spans.narrowed_write(refusal.write)
    refusal = replace(refusal, write=write)
    module = origins.in_place_module(write)
    writer = f"`{write.optimizer}.step()`" if write.is_step and write.optimizer else _layer(write)
    label = f"{writer} writes it here" if writer else "written here"
    if code is Code.VIEW_BASE_WRITE:
        label = f"{writer} updates the base" if writer else "the base, or another view of it, is written here"
    finding = _finding(code, kind.headline, write, refusal.tensor, label + _outcome(refusal))
    finding.notes["why"] = kind.why
    finding.origins = [*(origins.of_inplace_flag(module, write.frames) if module else ()), *kind.origins(refusal)]
    if used := site_of(refusal.used_at, label="the view is used here, and PyTorch refuses"):
        finding.uses = [used]
        if not finding.writes:
            finding.notes["line"] = "the writing line is not known"
    if refusal.detail:
        finding.observed["refused"] = refusal.detail
    return finding


def _layer(write: WriteEvent) -> str:
    """The layer that writes by itself, as `ReLU(inplace=True)` and `BatchNorm` do."""
    if module := origins.in_place_module(write):
        return module.type
    return write.writer.layers[0].lstrip("_") if write.writer.layers else ""


def _outcome(refusal: Refusal) -> str:
    return "" if refusal.used_at else ", and PyTorch refuses"


def frozen(write: WriteEvent, tensor: TensorInfo, frozen_at: Frames) -> Finding:
    finding = _finding(
        Code.FROZEN_WRITE, "{name} is written, and shares memory with a frozen tensor", write, tensor, ""
    )
    finding.origins = origins.sites_of(frozen_at, "frozen here")
    return finding


def _finding(code: Code, headline: str, write: WriteEvent, tensor: TensorInfo, label: str) -> Finding:
    variable = syntax.name_of(write.target) or tensor.name
    site = origins.write_site(write, label)
    message = headline.format(name=f"`{variable}`" if variable else "a tensor")
    return Finding(code, message, [site] if site else [], tensor=None if tensor == TensorInfo() else tensor)
