"""The numbers that a run leaves behind, and how two runs' numbers compare.

A tensor is recorded as a sketch: its norm, its count of infinities and NaNs, and a few random projections, which
differ between two tensors by about the norm of their difference.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from gradsan.model.words import counted

SUFFIX = ".records"  # after a process's rank or name
FAULT = "fault-"  # before the number of a backward that met a new fault. Recording starts at the first of them.
ENDED = "ended-"  # before the number of the last backward of a process that has ended
STEPS = "GRADSAN_FIX_STEPS"

TOLERANCE = 2e-5  # of a tensor's norm: a copy may change the order in which floats are summed
_NOISE = 1e-7  # of the largest norm beside it, for gradients that are zero but for rounding

Sketch = list[float]


class Kind(StrEnum):
    LOSS = "loss"
    GRADIENT = "gradient"  # after a backward
    WEIGHT = "hand-updated weight"  # after a backward, of those that no optimizer holds
    BUFFER = "buffer"
    STEP_GRADIENT = "gradient given to the optimizer"
    STEP_WEIGHT = "weight after the step"


_AT_STEPS = (Kind.STEP_GRADIENT, Kind.STEP_WEIGHT)
_GRADIENTS = (Kind.GRADIENT, Kind.STEP_GRADIENT)


@dataclass(frozen=True)
class Record:
    kind: str
    moment: str  # "backward 3", or "step 2 of optimizer 1"
    backward: int
    sketches: dict[str, Sketch]


Records = dict[str, list[Record]]  # by process


def read(folder: Path) -> Records:
    def of_file(path: Path) -> list[Record]:
        *lines, _unfinished = path.read_text().split("\n")
        return [Record(**json.loads(line)) for line in lines]

    return {path.stem: of_file(path) for path in sorted(folder.glob("*" + SUFFIX))}


def faults(folder: Path) -> list[int]:
    return _marks(folder, FAULT)


def last_backward_of_ended(folder: Path) -> int:
    """The number from which a new process counts on, so that each stage of a script has numbers of its own."""
    return max(_marks(folder, ENDED), default=0)


def _marks(folder: Path, prefix: str) -> list[int]:
    return [int(path.name.removeprefix(prefix)) for path in folder.glob(prefix + "*")]


@dataclass(frozen=True)
class Comparison:
    difference: str = ""  # the first one
    agreement: str = ""  # what was compared, if there is no difference
    why_void: str = "the two runs recorded no gradients at the same step"  # with neither: why nothing could be
    only_in_backward: bool = False  # the first difference is in a gradient, after a forward that matched


def compare(reference: Records, trial: Records, *, reorders: bool = False) -> Comparison:
    """Compares two runs, process by process.

    With `reorders`, backward calls can't be paired, so the optimizers' view and the set of losses are compared.
    """
    pairs: list[tuple[Record, Record]] = []
    idle = _idle_weights(reference) & _idle_weights(trial)
    reference, trial = _without(idle, reference), _without(idle, trial)
    for process, expected in reference.items():
        if not (actual := trial.get(process, [])) and expected:
            return Comparison(f"{process} recorded nothing")
        has_steps = any(record.kind in _AT_STEPS for record in expected)
        kinds = set(Kind) if not reorders else set(_AT_STEPS) if has_steps else {Kind.LOSS, Kind.GRADIENT}
        by_moment = {(record.kind, record.moment): record for record in actual}
        where = f" on {process}" if len(reference) > 1 else ""
        for record in (record for record in expected if record.kind in kinds):
            if other := by_moment.get((record.kind, record.moment)):
                if difference := _difference(record, other):
                    follows_loss = bool(pairs) and pairs[-1][0].kind == Kind.LOSS and record.kind == Kind.GRADIENT
                    return Comparison(f"at {record.moment}{where}, {difference}", only_in_backward=follows_loss)
                pairs.append((record, other))
            elif not reorders and record.backward < actual[-1].backward:
                return Comparison(f"at {record.moment}{where}, there is no {record.kind}")
        stepped = {name for record in expected if record.kind in _AT_STEPS for name in record.sketches}
        if reorders and stepped - {name for _, other in pairs for name in other.sketches}:
            return Comparison()
        if reorders and has_steps and (lost := next(_unmatched_losses(expected, actual), None)):
            return Comparison(f"the loss of {lost.moment}{where} no longer occurs")
    return _without_difference(pairs, reference, reorders)


def _without_difference(pairs: list[tuple[Record, Record]], reference: Records, reorders: bool) -> Comparison:
    """An agreement, unless the records that match would have done so for almost any patch."""
    gradients = [record for record, _ in pairs if record.kind in _GRADIENTS]
    if not gradients:
        return Comparison()
    if not any(map(_is_telling, gradients)):
        return Comparison(why_void="at every compared step the gradients are zero, or hold NaNs or infinities")
    moved, weights = weights_that_moved(next(iter(reference.values())))
    if reorders and weights and not moved:
        return Comparison(why_void="no weight changes in the compared steps, so their order makes no difference")
    return Comparison(agreement=_agreement(pairs, len(reference)))


def _idle_weights(records: Records) -> set[str]:
    """The weights that get no gradient and never change. They may hold whatever `torch.empty` found in memory."""
    histories = [pair for own in records.values() for pair in _histories(own).items()]
    changing = {name for name, (first, *rest) in histories if not rest or any(other != first for other in rest)}
    return {name for name, _ in histories} - changing - with_gradient(records)


def _without(names: set[str], records: Records) -> Records:
    def kept(record: Record) -> Record:
        return replace(record, sketches={name: each for name, each in record.sketches.items() if name not in names})

    return {process: [record for record in map(kept, own) if record.sketches] for process, own in records.items()}


def _is_telling(gradients: Record) -> bool:
    """Whether the gradients are finite and not all zero."""
    sketches = gradients.sketches.values()
    return any(norm for norm, *_ in sketches) and not any(nonfinite for _, nonfinite, *_ in sketches)


def _difference(expected: Record, actual: Record) -> str:
    """The first way in which two records differ, or an empty string."""
    if odd := sorted(expected.sketches.keys() ^ actual.sketches.keys()):
        return f"only one of the runs has a {expected.kind} for {odd[0]}"
    floor = 0 if expected.kind == Kind.BUFFER else _NOISE * max(norm for norm, *_ in expected.sketches.values())
    for name, sketch in expected.sketches.items():
        (norm, nonfinite, *projections), (other_norm, other_nonfinite, *others) = sketch, actual.sketches[name]
        gap = max(abs(norm - other_norm), math.dist(projections, others) / math.sqrt(len(others)))
        if nonfinite != other_nonfinite:
            return f"the {expected.kind} ({name}) differs in its infinities or NaNs"
        if gap > TOLERANCE * norm + floor:
            what = "loss" if expected.kind == Kind.LOSS else f"{expected.kind} ({name})"
            percent = float(f"{100 * gap / max(norm, other_norm):.2g}")
            return f"the {what} differs by about {percent:g}%"
    return ""


def _unmatched_losses(expected: list[Record], actual: list[Record]) -> Iterator[Record]:
    """The expected losses that no longer occur, but for those at either end, which may have left the recording."""
    others = [record for record in actual if record.kind == Kind.LOSS]
    losses = [record for record in expected if record.kind == Kind.LOSS and record.backward < actual[-1].backward]
    return (loss for loss in losses[1:-1] if all(_difference(loss, other) for other in others))


def _agreement(pairs: list[tuple[Record, Record]], processes: int) -> str:
    """The sentence that says what was compared."""
    kinds = Counter(record.kind for record, _ in pairs)
    nouns = {
        "losses": kinds[Kind.LOSS],
        "gradients": True,
        "weights": kinds[Kind.WEIGHT] + kinds[Kind.STEP_WEIGHT],
        "buffers": kinds[Kind.BUFFER],
    }
    *first, last = (noun for noun, compared in nouns.items() if compared)
    steps = kinds[Kind.STEP_WEIGHT] // processes
    span = counted(steps, "optimizer step") if steps else counted(kinds[Kind.GRADIENT] // processes, "backward call")
    is_exact = all(record.sketches == other.sketches for record, other in pairs)
    has_nan = any(nonfinite for record, _ in pairs for _, nonfinite, *_ in record.sketches.values())
    subject = f"{', '.join(first)} and {last}" if first else last
    return (
        f"{subject} match the reference {'exactly' if is_exact else f'to {TOLERANCE:g}'} over {span}"
        + (f" on {processes} processes" if processes > 1 else "")
        + ("; both runs have infinities or NaNs at some steps" if has_nan else "")
    )


def _names(records: Records, *kinds: Kind) -> list[str]:
    return [name for own in records.values() for record in own if record.kind in kinds for name in record.sketches]


def held_by_optimizers(records: Records) -> set[str]:
    """The parameters of the optimizers that stepped."""
    return set(_names(records, Kind.STEP_WEIGHT))


def with_gradient(records: Records) -> set[str]:
    return set(_names(records, *_GRADIENTS))


def starved_optimizers(records: Records) -> set[str]:
    """The optimizers that step, and never have a gradient."""
    stepped, fed = (_names(records, kind) for kind in (Kind.STEP_WEIGHT, Kind.STEP_GRADIENT))
    return {name.partition(" of ")[2] for name in stepped} - {name.partition(" of ")[2] for name in fed}


def cut_off(reference: Records, trial: Records) -> list[str]:
    """The parameters that get a gradient only in the reference. A leaf that lives for one backward is no parameter."""
    leaves = Counter(_names(reference, Kind.WEIGHT))
    is_short = max(leaves.values(), default=0) <= len(reference)
    lost = with_gradient(reference) - with_gradient(trial) if trial else set()
    weights = {name for name, count in leaves.items() if is_short or count > len(reference)}
    return sorted(name for name in lost if name in weights | held_by_optimizers(reference))


def _histories(records: Iterable[Record]) -> dict[str, list[Sketch]]:
    """The successive values of each weight."""
    history: dict[str, list[Sketch]] = {}
    for record in records:
        for name, sketch in record.sketches.items() if record.kind in (Kind.WEIGHT, Kind.STEP_WEIGHT) else ():
            history.setdefault(name, []).append(sketch)
    return history


def weights_that_moved(records: Iterable[Record]) -> tuple[int, int]:
    """How many weights changed during the run, and how many were recorded more than once."""
    repeated = [sketches for sketches in _histories(records).values() if len(sketches) > 1]
    return sum(sketches[0] != sketches[-1] for sketches in repeated), len(repeated)
