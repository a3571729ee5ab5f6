"""Decides how many rounds of a loop are followed."""

from collections.abc import Iterator, Sequence

from gradsan.static.graph import PredictedWrite, Tensor
from gradsan.static.run import Run
from gradsan.static.values import Const, Seq, Value, tensors_in

_LONG_ROUND = 4  # statements


def rounds(run: Run, items: Seq) -> Iterator[Value]:
    """The items to run the loop's body for. The loop is noted as running until they end."""
    tape = run.tape
    run.loops += 1
    tape.cut_loops += not items.exact
    kept_graphs, conditions, first_write = tape.kept_graphs, tape.conditions, len(tape.writes)
    outer_conditions, run.loop_conditions = run.loop_conditions, conditions
    backwards = len(tape.backwards)
    try:
        for item in items.items[:]:
            tape.next_round(first_write, conditions)
            first_write, first_backward, spent = len(tape.writes), len(tape.backwards), run.spent
            yield item
            for write in tape.writes[first_write:] if _holds_a_parameter(item) else ():
                write.sure &= write.conditions == conditions  # else it may be only for biases, which no op saves
            if run.sought and len(tape.backwards) > first_backward and run.sought <= tape.sure_writes():
                run.budget = -1  # it has its answer, and winds down as a run that is too long does
            if run.budget < 0:
                tape.doubts += 1  # what the other rounds would have done stays undone
                return
            is_costly = not items.exact and run.spent > spent + _LONG_ROUND and run.hurries
            if is_costly and _are_harmless(tape.writes[first_write:]):
                return
        # A state that starts as zeros makes the first step save no weight, so a stale graph takes three.
        if tape.kept_graphs > kept_graphs and not items.exact and items.items and (third := _after(items.items[-1])):
            tape.next_round(first_write, conditions)
            yield third
    finally:
        for save in items.ahead or () if len(tape.backwards) > backwards else ():
            save.sure = False  # the iterator makes it later than it was followed: after the earlier rounds' updates
        tape.conditions, run.loop_conditions = conditions, outer_conditions
        run.loops -= 1
        tape.cut_loops -= not items.exact


def _holds_a_parameter(item: Value) -> bool:
    return any(tensor.memory.kind == "parameter" for tensor in tensors_in(item, depth=1))


def _are_harmless(writes: Sequence[PredictedWrite]) -> bool:
    """Whether a round's writes all went to tensors that no backward waits for."""
    return not any(write.sure and write.tensor.known and write.tensor.memory.awaited for write in writes)


def _after(item: Value) -> Value | None:
    """The item of a further round. None after a loss, a layer or an optimizer, which cannot stand for another."""
    if isinstance(item, Seq):
        parts = list(map(_after, item.items))
        return item.like([part for part in parts if part]) if all(parts) else None
    if isinstance(item, Const):
        return Const(item.value + 1, loose=True) if item.loose and isinstance(item.value, int) else item
    return item if isinstance(item, Tensor) and not item.history.node else None
