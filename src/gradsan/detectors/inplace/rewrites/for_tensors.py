"""Which rewrites fit a write to an ordinary tensor, or one that was refused, and in what order."""

import ast

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.rewrites import (
    copies,
    flags,
    model_state,
    out_of_place,
    refusals,
    schedule,
    stacking,
)
from gradsan.detectors.inplace.rewrites.writes import WriteInSource
from gradsan.edits.editing import Rule, guessing
from gradsan.model.findings import Finding
from gradsan.source import aliases

_AT_WRITER: list[Rule] = [out_of_place.rewrite, copies.before_write]
AT_READER: list[Rule] = [copies.of_saved_operand, copies.of_any_saved]
_REFUSED_VIEWS = (
    Code.MULTI_OUTPUT_VIEW_WRITE,
    Code.HOOK_VIEW_WRITE,
    Code.NO_GRAD_VIEW_WRITE,
    Code.VIEW_BASE_WRITE,
    Code.DROPPED_HOOK,
)


def of_refused(finding: Finding, write: WriteInSource | None) -> list[Rule] | None:
    """The rules for a write that does not happen. None for any other fault."""
    kind = finding.tensor.kind if finding.tensor else "tensor"
    match finding.code:
        case Code.FROZEN_WRITE | Code.SHARED_GRADIENT:
            return _AT_WRITER
        case Code.LEAF_WRITE | Code.LEAF_VIEW_WRITE:
            if write and refusals.is_update(write):
                return [refusals.under_no_grad]  # out of place it would run, and never train
            return [flags.clear_flag, refusals.without_requires_grad, *_AT_WRITER, refusals.under_no_grad]
        case Code.OVERLAPPING_WRITE:
            if finding.observed.get("refused") == "source":
                return [refusals.from_a_copy]
            return [refusals.with_own_memory, guessing(copies.before_write), guessing(refusals.from_a_copy)]
        case Code.INFERENCE_WRITE:
            is_lost = write and write.must_reach_others and isinstance(write.root.node, ast.Name)
            return [refusals.without_inference_mode, flags.clear_flag, *([] if is_lost else [copies.before_write])]
        case Code.TRANSFORM_WRITE:
            is_layer = any(origin.module_type for origin in finding.origins)
            return [refusals.without_running_statistics] if is_layer else [flags.clear_flag, out_of_place.rewrite]
        case Code.CHECKPOINT_CACHE:
            return []  # only the author knows whether the cache is needed in training
        case Code.VIEW_BASE_WRITE if kind == "parameter" or not write or write.must_reach_others:
            return []  # the write is meant, and the view must be made again after it
        case code if code in _REFUSED_VIEWS:
            update = [refusals.under_no_grad] if write and refusals.is_update(write) and kind == "parameter" else []
            # A call such as `optimizer.step(closure)` need not write its first argument.
            at_writer = _AT_WRITER if write and write.form != "call" else map(guessing, _AT_WRITER)
            return [*update, flags.clear_flag, *at_writer]
    return None


def of_overwritten(write: WriteInSource | None) -> list[Rule]:
    others: list[Rule] = [
        out_of_place.rewrite_item,
        copies.in_caller,
        schedule.write_after_backward,
        model_state.copied,
        copies.of_all_saves,
    ]
    if write is None:
        return [*AT_READER, *others]
    if write.is_refill and not isinstance(write.target.node, ast.Subscript):
        return [copies.of_saved_operand, *_AT_WRITER, *AT_READER, *others]
    if write.must_reach_others:
        is_whole = write.form != "indexed" and not isinstance(write.root.node, ast.Name)
        rebind: list[Rule] = [out_of_place.rewrite] if is_whole and _can_rebind(write) else []
        if (inner := write.through_argument) and not inner.must_reach_others:
            rebind = [copies.of_argument]
        return [*rebind, *AT_READER, *others, *map(guessing, _AT_WRITER)]
    if write.form == "indexed" and not _is_through_alias(write):
        return [
            out_of_place.rewrite,
            copies.of_saved_slice,
            copies.before_write,
            stacking.rewrite,
            *AT_READER,
            *others,
        ]
    return [*_AT_WRITER, *AT_READER, *others]


def _can_rebind(write: WriteInSource) -> bool:
    """Whether the result is dropped, or already goes back to the variable, as in `self.x = self.x.add_(y)`."""
    statement = write.spot.statement.node
    is_assigned = any(aliases.key(target) == write.name for target, _ in aliases.bindings(statement))
    return write.form == "rebind" or is_assigned or isinstance(statement, ast.Expr | ast.AugAssign)


def _is_through_alias(write: WriteInSource) -> bool:
    value = aliases.definition(write.root)
    return write.is_on_argument or bool(value and any(aliases.sources(value.node)))
