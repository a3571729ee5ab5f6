"""Which rewrites fit a finding, and in what order."""

from collections.abc import Iterator
from contextlib import suppress

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.rewrites import (
    checkpointed,
    constants,
    copies,
    flags,
    for_tensors,
    forwards,
    model_state,
    out_of_place,
    schedule,
)
from gradsan.detectors.inplace.rewrites.writes import writes_of
from gradsan.edits import carried_state, reused_results, sums
from gradsan.edits.editing import Candidate, Inapplicable, Rule
from gradsan.model.findings import Finding


def _cut_carried_state(finding: Finding) -> Iterator[Candidate]:
    """Only for a graph that has crossed a step. Several backward calls of one forward carry nothing."""
    if finding.code == Code.STALE_GRAPH or "carried_by" in finding.observed:
        yield from carried_state.cut(finding)


_OF_WEIGHTS: list[Rule] = [copies.of_saved_operand, model_state.copied]
_CARRIED: list[Rule] = [
    sums.between_passes,
    constants.target_network,
    forwards.below_the_step,
    _cut_carried_state,
    constants.rollout,
    schedule.limit_to_own_turn,
    forwards.detach_between_stages,
    reused_results.as_constant,
    reused_results.in_each_step,
]
_REORDERED: list[Rule] = [
    schedule.cut_unneeded_path,
    schedule.swap_helpers,
    schedule.swap_updates,
    schedule.step_after_both,
    schedule.limit_backward,
    schedule.drop_surplus_step,
    schedule.recompute,
]
_STEPS = (Code.STEP_BEFORE_BACKWARD, Code.FUSED_STEP, Code.STATE_DICT_LOAD)


def rules(finding: Finding) -> list[Rule]:
    """The likely intent comes first, then the smallest edit that copies the least."""
    write = next(iter(writes_of(finding)), None)
    kind = finding.tensor.kind if finding.tensor else "tensor"
    if (refused := for_tensors.of_refused(finding, write)) is not None:
        return refused
    match finding.code:
        case Code.DDP_BUFFER_BROADCAST:
            return [flags.keep_buffers_local, *for_tensors.AT_READER]
        case Code.EMBEDDING_MAX_NORM:
            return [*_OF_WEIGHTS, copies.of_all_saves]
        case Code.BATCHNORM_STATISTICS:
            return [model_state.copied, copies.of_all_saves]
        case Code.STALE_GRAPH:  # a copy of the weights would match the reference, and keep a graph that only grows
            return [*_CARRIED, *_REORDERED]
        case _ if _is_rollout(finding):  # likewise
            return _CARRIED
        case Code.CHECKPOINT_STATE if write and write.name.startswith("self."):
            # The recomputation would read the new tensor, were the attribute given one.
            at_reader = [] if finding.saves[1:] else for_tensors.AT_READER
            return [checkpointed.pass_state, *at_reader, *_REORDERED, schedule.write_after_backward]
        case code if code in _STEPS:
            return [
                model_state.restore_buffers_only,
                *_CARRIED,
                *_REORDERED,
                schedule.write_after_backward,
                *_OF_WEIGHTS,
            ]
    if kind == "parameter":
        rebind = [out_of_place.rewrite] if write and write.form == "rebind" else []
        moved = schedule.write_after_backward
        return [*_REORDERED, *_CARRIED, copies.of_saved_operand, moved, *rebind, *_OF_WEIGHTS]
    return [flags.clear_flag, *for_tensors.of_overwritten(write), flags.clear_flags_of_model, *_CARRIED]


def _is_rollout(finding: Finding) -> bool:
    with suppress(Inapplicable):
        return bool(finding.tensor and finding.tensor.kind == "parameter" and any(constants.rollout(finding)))
    return False
