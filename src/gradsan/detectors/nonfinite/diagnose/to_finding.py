"""The report on a NaN or an Inf that has done harm, or is about to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from gradsan.detectors.nonfinite.diagnose import data_trail, remedies
from gradsan.detectors.nonfinite.diagnose.origins import Kind, Origin, first_selector_after, origin_of
from gradsan.detectors.nonfinite.events import HALF, Incident, Op, Values
from gradsan.model.events import Frames
from gradsan.model.findings import Confidence, Finding, Fix, Site
from gradsan.model.words import counted
from gradsan.source.sites import site_of

_NAMED_WEIGHTS = 3
_MOST_LOCATED, _MOST_SUSPECTS = 200, 20
_SHOWN_SUSPECTS = 3
_SHOWN_MAKERS = 2


@dataclass(frozen=True)
class Harm:
    """Why the value matters, and what the program holds at that moment."""

    at: Frames
    label: str
    look_up: data_trail.LookUp
    names: dict[int, str] = field(default_factory=dict)  # of the leaves, by their keys
    is_update: bool = True
    files: Sequence[str] = ()  # of the project's modules


def of_incident(incident: Incident, harm: Harm) -> Finding:
    origin = origin_of(incident)
    if incident.previous and (origin.kind is Kind.WEIGHT or (origin.op and origin.op.is_derived)):
        return of_incident(incident.previous, harm)  # the gradients of that backward went into this one
    report = _Report(incident, origin, harm)
    finding = report.diverged() if _has_diverged(incident, origin) else report.located()
    accumulates = 0 < incident.updates < incident.step - 1  # or skips steps
    when = f"backward {incident.step:,}, after {counted(incident.updates, 'update')}"
    finding.notes["when"] = f"at {when if accumulates else f'step {incident.step:,}'}"
    finding.notes["when"] += ", with a finite loss" * (not incident.loss)
    if spoiled := [leaf.key for leaf in incident.leaves if leaf.spoiled]:
        finding.notes["reached"] = "the gradients of " + listed([harm.names.get(key, "") for key in spoiled])
    return finding


def of_rejected(incident: Incident, harm: Harm) -> Finding | None:
    """For a value on which the program stopped before any backward. None if no op is known to have made it."""
    origin = origin_of(incident)
    report = _Report(incident, origin, harm)
    if _has_diverged(incident, origin):
        return replace(report.diverged(), silent=False)
    return replace(report.located(), silent=False) if origin.op else None


def of_update(at: Frames, step: int, weights: list[str], values: Values, dtype: str) -> Finding:
    """For weights that were seen to be finite just before an optimizer's step, as their gradients were."""
    site = site_of(at, label=f"makes {values.word}{values.share} of {listed(weights[:1])}", op="step")
    finding = _finding(
        "nan-update", f"the update turns finite weights and gradients into {values.word}", [site], [site]
    )
    finding.notes |= {"when": f"at step {step:,}", "reached": listed(weights)}
    finding.fixes = [Fix(remedies.HALF_OPTIMIZER)] if dtype in HALF else []
    return finding


def of_weight(harm: Harm, name: str, values: Values, dtype: str = "") -> Finding:
    """For a weight that has become bad since a backward with finite gradients. `harm` is the next update."""
    site = site_of(harm.at, label=f"an earlier update left {values.word}{values.share} of {listed([name])}")
    message = f"{listed([name])} became {values.word} after a backward whose gradients were finite"
    finding = _finding("nan-update", message, [site], [site])
    finding.fixes, finding.confidence = [Fix(remedies.HALF_OPTIMIZER)] if dtype in HALF else [], "high"
    finding.notes["confidence"] = "high: this is the next line that wrote the weight; the earlier write was not watched"
    return finding


def of_unseen_gradients(harm: Harm, weights: list[str], *, after_backward: bool) -> Finding:
    """For bad gradients that no watched backward made."""
    when = "were finite after backward, and are not at the update" if after_backward else "are not finite at the update"
    finding = _finding("nan-update", f"the gradients {when}", [site_of(harm.at, label=harm.label)], [])
    finding.notes["reached"] = "the gradients of " + listed(weights)
    where = "that clips, scales or sets the gradients before this line"
    finding.notes["confidence"] = f"the line that made the value is not known; look at the code {where}"
    finding.fixes = [Fix("keep an epsilon in each division by a gradient's norm, or skip the step")]
    finding.causes, finding.confidence = finding.events, "low"
    return finding


def listed(names: list[str]) -> str:
    shown = [f"`{name}`" for name in names if name][:_NAMED_WEIGHTS]
    rest = len(names) - len(shown)
    return ", ".join(shown) + f" and {rest:,} more" * bool(rest) if shown else counted(rest, "tensor")


def _has_diverged(incident: Incident, origin: Origin) -> bool:
    """Whether the loss had grown by orders of magnitude before something overflowed."""
    losses = [abs(loss) for loss in incident.earlier_losses]
    has_grown = len(losses) > 1 and losses[-1] > max(100 * min(losses[1:]), 10 * losses[0])
    is_vague = origin.kind is Kind.WEIGHT or (not origin.sure and origin.kind is not Kind.DATA)
    return has_grown and (origin.is_overflow or is_vague)


def _finding(code: str, message: str, events: list[Site | None], causes: list[Site | None]) -> Finding:
    return Finding(code, message, events=[*filter(None, events)], causes=[*filter(None, causes)], silent=True)


class _Report:
    def __init__(self, incident: Incident, origin: Origin, harm: Harm) -> None:
        self._incident, self._origin, self._harm = incident, origin, harm
        self._harm_site = site_of(harm.at, label=harm.label)
        self._doubts: list[tuple[Confidence, str]] = []

    def diverged(self) -> Finding:
        first, *_, last = self._incident.earlier_losses
        message = f"the loss grew from {first:.3g} to {last:.3g} and overflowed; no single line is at fault"
        return _finding("diverged", message, [self._harm_site], [])

    def located(self) -> Finding:
        origin = self._origin
        recorded = {op.locate().frames: op for op in origin.suspects[:_MOST_LOCATED] if not op.locate().doubt}
        suspects = list(recorded.values())[:_MOST_SUSPECTS]
        if given_data := self._given_bad_data(suspects):
            finding = given_data
        elif origin.kind is Kind.UNKNOWN or not origin.op:
            finding = self._unknown(suspects)
        elif origin.kind is Kind.WEIGHT:
            finding = self._weight(origin.op)
        elif origin.kind is Kind.DATA:
            finding = self._data(origin.op, origin.values, self._clues(origin.op))
        elif origin.may_be_given and (proven := [clue for clue in self._clues(origin.op) if clue.holds_nan]):
            finding = self._data(origin.op, None, proven)
        else:
            finding = self._made(origin.op)
        if origin.may_be_masked:
            self._doubts.append(("high", "its gradient was not followed through every op on its way to the weights"))
        if self._doubts:
            finding.confidence = max((level for level, _ in self._doubts), key=get_args(Confidence).index)
            reasons = "; ".join(dict.fromkeys(reason for _, reason in self._doubts))
            finding.notes["confidence"] = f"{finding.confidence}: {reasons}"
        return finding

    def _site(self, op: Op, label: str) -> Site | None:
        located = op.locate()
        if located.doubt:
            self._doubts.append((located.confidence, located.doubt))
        return site_of(located.frames, label=label, op=op.name)

    def _aside(self, op: Op | None, label: str) -> Site | None:
        """The site of an op that only adds to the story, and so is left out unless its line is certain."""
        if op is None or (located := op.locate()).doubt:
            return None
        return site_of(located.frames, label=label, op=op.name)

    def _kept_from_the_loss(self, op: Op, sentence: str, sites: list[Site | None], unmasked_code: str) -> Finding:
        """For a bad value of the forward pass that spoils only the gradient. `sites` has the line to change last."""
        selector = first_selector_after(self._origin.spoiler or op, self._incident.ops)
        dropped = self._aside(selector, "dropped from the loss here, but backward multiplies it by 0")
        end = "masking it afterwards leaves NaN in the gradient" if selector else "spoils the gradient but not the loss"
        code = "nan-masked" if selector else unmasked_code
        return _finding(code, f"{sentence}, and {end}", [*sites, dropped, self._harm_site], sites[::-1])

    def _made(self, op: Op) -> Finding:
        origin = self._origin
        sentence, remedy = self._how_it_made(op)
        weight = self._weight_of(op)
        label = (
            "makes it" + f" with `{weight}`" * bool(weight) + (" in forward" if origin.in_forward else " in backward")
        )
        site, mask = self._site(op, label), self._aside(origin.mask, "masked here")
        if origin.in_forward and not self._incident.loss:
            finding = self._kept_from_the_loss(op, sentence, [mask, site], "nan-gradient")
        else:
            code = "nan-forward" if origin.in_forward else "nan-gradient"
            finding = _finding(code, sentence, [mask, site, self._harm_site], [site, mask])
        finding.fixes = [Fix(remedy)] if remedy else []
        return finding

    def _weight_of(self, op: Op) -> str:
        """The name of a weight that the op uses, which tells the layers of a loop or a `Sequential` apart."""
        for _, source in reversed(list(op.edges())) if op.name in ("addmm", "mm", "convolution") else ():
            while source.name in ("t", "to_copy") and source.inputs[0]:
                source = source.inputs[0]
            if source.leaf and (name := self._harm.names.get(source.leaf.key)):
                return name
        return ""

    def _how_it_made(self, op: Op) -> tuple[str, str]:
        """What the op did, and the cure."""
        origin, name = self._origin, f"`{op.name}`"
        bad = f"{origin.values.word}{origin.values.share}" if origin.values else "a NaN or an Inf"
        remedy = remedies.remedy_for(op.name, is_half=op.dtype in HALF)
        if origin.is_overflow and origin.kind is not Kind.GRADIENT:
            fallback = remedy if op.name.startswith("exp") else remedies.OVERFLOW
            remedy = remedies.HALF_OVERFLOW if op.dtype in HALF else fallback
        if op.name == "CompiledFunction":
            remedy = remedies.IN_COMPILED_CODE
        elif op.is_function and not origin.in_forward and op.dtype not in HALF:
            remedy = remedies.IN_FUNCTION
        if origin.kind is Kind.SINGULAR and op.reading.singularity:
            return op.reading.singularity.sentence, remedy or remedies.NO_RULE * (not origin.in_forward)
        if not origin.sure:
            self._doubts.append(("medium", "the value may come from an op beside this one that was not looked at"))
        match origin.kind:
            case Kind.OVERFLOW:
                return f"{name if origin.in_forward else f'the gradient of {name}'} overflows {op.dtype}", remedy
            case Kind.CONSUMED:
                return f"{name} is given {bad}", remedies.MASK_CONSUMED if origin.sure else ""
            case Kind.GRADIENT:
                return f"the gradient of {name} is the first that is not finite", remedy or remedies.NARROW_DOWN
        return f"{name} holds {bad}" if op.is_function else f"{name} gives {bad}", remedy

    def _clues(self, op: Op) -> list[data_trail.Clue]:
        ops = (each for each in self._incident.ops if each.reading.saved)
        in_graph = {site.innermost for each in ops if (site := site_of(each.locate().frames))}
        site = site_of(op.locate().frames)
        stack = (*site.callers[::-1], *site.stack) if site else ()
        has_bad_weight = any(values.bad for name, values in op.reading.saved.items() if name.endswith("weight"))
        is_setting = has_bad_weight and self._origin.kind is Kind.DATA
        return data_trail.clues(stack, self._harm.look_up, in_graph, self._harm.files, is_setting=is_setting)

    def _data(self, op: Op, values: Values | None, clues: list[data_trail.Clue]) -> Finding:
        holder = next((clue for clue in clues if clue.values), None)
        held = holder.values.word if holder and holder.values else "a NaN or an Inf"
        bad = f"{values.word}{values.share}" if values else held
        is_seen = self._origin.sure or holder is not None
        used = self._site(op, f"`{op.name}` {'is' if is_seen else 'may be'} given {bad}, from outside the graph")
        if not is_seen:
            self._doubts.append(("medium", "the op at which it enters saves no operand, so that was not seen"))
        subject = f"`{holder.variable}` holds {held}" if holder else ""
        if not self._incident.loss:
            return self._kept_from_the_loss(op, subject or f"`{op.name}` is given {bad}", [used], "nan-input")
        by_line: dict[tuple[str, int], Site] = {}
        for clue in clues:
            if clue.risk and (site := site_of(clue.stack, label=f"may make it: {clue.risk}")):
                by_line.setdefault((site.file, site.line), site)
        made = list(by_line.values())[:_SHOWN_MAKERS]
        if made:
            self._doubts.append(
                ("medium", "ops outside the graph are not watched, so the maker was read from the source")
            )
        enters = "enters the graph" if is_seen else "probably enters the graph"
        end = "the loss" if self._incident.step else "the line that raises"
        message = f"{subject}, and it reaches {end}" if subject else f"{bad} {enters} at `{op.name}`"
        return _finding("nan-input", message, [*made[::-1], used, self._harm_site], [*made, used])

    def _weight(self, user: Op) -> Finding:
        weight, values = self._origin.weight, self._origin.values
        assert weight and weight.leaf and values
        name = listed([self._harm.names.get(weight.leaf.key, "")])
        if weight.leaf.is_new or not self._harm.is_update:
            finding = self._data(user, values, [clue for clue in self._clues(user) if clue.risk])
            finding.message = f"{name} holds {values.word}{values.share} before it is used"
            return finding
        return of_weight(self._harm, self._harm.names.get(weight.leaf.key, ""), values, weight.dtype)

    def _given_bad_data(self, suspects: list[Op]) -> Finding | None:
        for op in suspects:
            clues = [] if op.is_function else self._clues(op)
            if any(clue.values for clue in clues):
                self._doubts.append(("high", "this op was not probed; its operand was found among the variables"))
                return self._data(op, None, clues)
        return None

    def _unknown(self, suspects: list[Op]) -> Finding:
        incident = self._incident
        sites = [self._site(op, f"suspect: `{op.name}`") for op in suspects[:_SHOWN_SUSPECTS]]
        if incident.earliest_bad_save:
            sites = [site_of(incident.earliest_bad_save, label="the earliest saved value that is not finite")]
            self._doubts.append(("medium", "the graph is too large to be followed, so the maker may be just before"))
        elif incident.is_distributed and not incident.loss:
            sites = []
            self._doubts.append(("low", "no op of this rank was seen to make it, so it may come from another rank"))
        else:
            self._doubts.append(("low", "no op that was looked at made the value"))
        code, what = ("nan-forward", "the loss is") if incident.loss else ("nan-gradient", "the gradients are")
        called = site_of(incident.called_at, label=f"{what} not finite here")
        finding = _finding(code, f"{what} not finite", [*sites, called, self._harm_site], sites)
        finding.fixes = [] if incident.loss else [Fix(remedies.NARROW_DOWN)]
        return finding
