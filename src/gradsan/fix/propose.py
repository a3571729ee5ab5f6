"""Ranked candidates for a finding. `run` prints the first as its help, and `fix` tries them in order."""

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from gradsan.codes import Code
from gradsan.findings import Edit, Finding
from gradsan.fix import aliases
from gradsan.fix.editing import Candidate, Inapplicable
from gradsan.fix.rewrites import carried, checkpointed, constants, copies, out_of_place, refusals, schedule, stacking
from gradsan.fix.writes import Write, writes_of

_Rule = Callable[[Finding], Iterator[Candidate]]

_SUGGESTIONS = 3
_SUGGESTED_FINDINGS = 200  # no reader gets further

_AT_WRITER: list[_Rule] = [out_of_place.rewrite, copies.before_write]
_AT_READER: list[_Rule] = [copies.of_saved_operand, copies.of_any_saved]
_OF_WEIGHTS: list[_Rule] = [copies.of_saved_operand, copies.of_model_state]
_CARRIED: list[_Rule] = [
    carried.reset_between_passes,
    constants.target_network,
    carried.cut,
    constants.rollout,
    schedule.limit_to_own_turn,
    carried.made_before_loop,
    carried.kept_in_attribute,
]
_REORDERED: list[_Rule] = [
    schedule.cut_unneeded_path,
    schedule.swap_helpers,
    schedule.swap_updates,
    schedule.step_after_both,
    schedule.limit_backward,
    schedule.recompute,
]
_STEPS = (Code.STEP_BEFORE_BACKWARD, Code.FUSED_STEP, Code.STATE_DICT_LOAD)
_REFUSED_VIEWS = (Code.MULTI_OUTPUT_VIEW_WRITE, Code.HOOK_VIEW_WRITE, Code.NO_GRAD_VIEW_WRITE)


def suggest(findings: Iterable[Finding]) -> None:
    """Fills in `fixes`, untested. Advice is never worth an error of its own."""
    for finding in islice(findings, _SUGGESTED_FINDINGS):
        with suppress(Exception):
            finding.fixes = [candidate.as_fix() for candidate in islice(candidates(finding), _SUGGESTIONS)]


def candidates(finding: Finding) -> Iterator[Candidate]:
    seen: set[tuple[Edit, ...]] = set()
    for rule in _rules(finding):
        with suppress(Inapplicable):
            for candidate in rule(finding):
                if candidate.edits and candidate.edits not in seen:
                    seen.add(candidate.edits)
                    yield candidate


def _rules(finding: Finding) -> list[_Rule]:
    """The likely intent comes first, then the smallest edit that copies the least."""
    write = next(iter(writes_of(finding)), None)
    kind = finding.tensor.kind if finding.tensor else "tensor"
    match finding.code:
        case Code.FROZEN_WRITE | Code.SHARED_GRADIENT:
            return _AT_WRITER
        case Code.LEAF_WRITE | Code.LEAF_VIEW_WRITE:
            if write and refusals.is_update(write):
                return [refusals.under_no_grad]  # out of place it would run, and never train
            return [out_of_place.clear_flag, refusals.without_requires_grad, *_AT_WRITER, refusals.under_no_grad]
        case Code.OVERLAPPING_WRITE:
            return [refusals.with_own_memory, copies.before_write]
        case code if code in _REFUSED_VIEWS:
            update = [refusals.under_no_grad] if write and refusals.is_update(write) and kind == "parameter" else []
            return [*update, out_of_place.clear_flag, *_AT_WRITER]
        case Code.DDP_BUFFER_BROADCAST:
            return [out_of_place.keep_buffers_local, *_AT_READER]
        case Code.EMBEDDING_MAX_NORM:
            return [copies.of_saved_operand, copies.of_model_state]
        case Code.BATCHNORM_STATISTICS:
            return [copies.of_model_state]
        case Code.STALE_GRAPH:  # a copy of the weights would match the reference, and keep a graph that only grows
            return [*_CARRIED, *_REORDERED]
        case _ if _is_rollout(finding):  # likewise
            return _CARRIED
        case Code.CHECKPOINT_STATE if write and write.name.startswith("self."):
            # The recomputation would read the new tensor, were the attribute given one.
            at_reader = [] if finding.saves[1:] else _AT_READER
            return [checkpointed.pass_state, *at_reader, *_REORDERED, schedule.write_after_backward]
        case code if code in _STEPS:
            return [*_CARRIED, *_REORDERED, schedule.write_after_backward, *_OF_WEIGHTS]
    if kind == "parameter":
        rebind = [out_of_place.rewrite] if write and write.form == "rebind" else []
        moved = schedule.write_after_backward
        return [*_REORDERED, *_CARRIED, copies.of_saved_operand, moved, *rebind, *_OF_WEIGHTS]
    return [out_of_place.clear_flag, *_for_tensor(write), out_of_place.clear_flags_of_model, *_CARRIED]


def _is_rollout(finding: Finding) -> bool:
    with suppress(Inapplicable):
        return bool(finding.tensor and finding.tensor.kind == "parameter" and any(constants.rollout(finding)))
    return False


def _for_tensor(write: Write | None) -> list[_Rule]:
    others: list[_Rule] = [
        out_of_place.rewrite_item,
        copies.in_caller,
        schedule.write_after_backward,
        copies.of_model_state,
    ]
    if write is None:
        return [*_AT_READER, *others]
    if write.is_refill and not isinstance(write.target.node, ast.Subscript):
        return [copies.of_saved_operand, *_AT_WRITER, *_AT_READER, *others]
    if write.must_reach_others:
        is_whole = write.form != "indexed" and not isinstance(write.root.node, ast.Name)
        rebind: list[_Rule] = [out_of_place.rewrite] if is_whole and _can_rebind(write) else []
        return [*rebind, *_AT_READER, *others, *_AT_WRITER]
    if write.form == "indexed" and not _is_through_alias(write):
        return [
            out_of_place.rewrite,
            copies.of_saved_slice,
            copies.before_write,
            stacking.rewrite,
            *_AT_READER,
            *others,
        ]
    return [*_AT_WRITER, *_AT_READER, *others]


def _can_rebind(write: Write) -> bool:
    """Whether the result is dropped, or already goes back to the variable, as in `self.x = self.x.add_(y)`."""
    statement = write.spot.statement.node
    is_assigned = any(aliases.key(target) == write.name for target, _ in aliases.bindings(statement))
    return write.form == "rebind" or is_assigned or isinstance(statement, ast.Expr | ast.AugAssign)


def _is_through_alias(write: Write) -> bool:
    value = aliases.definition(write.root)
    return write.is_on_argument or bool(value and any(aliases.sources(value.node)))
