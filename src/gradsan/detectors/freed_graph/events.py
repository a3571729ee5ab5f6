"""What capture saw of a second backward, as plain data, and the cures among which the diagnosis chooses."""

from dataclasses import dataclass, field
from enum import StrEnum

from gradsan.model.events import Frames
from gradsan.model.variables import Variable


class Cure(StrEnum):
    CUT_STATE = "cut-state"  # detach or reset what each step hands to the next
    MAKE_CONSTANT = "make-constant"  # detach a result that is computed once
    COMPUTE_EACH_STEP = "compute-each-step"
    RESTART_SUM = "restart-sum"  # a loss is added to after its backward
    DETACH_IN_FIRST = "detach-in-first"  # the loss that freed the graph has no business in it
    DETACH_IN_SECOND = "detach-in-second"
    COMPUTE_AGAIN = "compute-again"  # the shared result, after the update
    KEEP_GRAPH = "keep-graph"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class OldWeights:
    """The leaves that the freed part of the graph leads to."""

    are_updated: bool = False  # since the first backward
    may_be_updated: bool = False  # by hand through `.data`, which leaves no trace but the gradient that it clears
    have_optimizer: bool = False
    lost_gradient: bool = False  # what the first backward gave them has been cleared
    are_run_again: bool = False  # the second loss has a pass of its own through them
    are_differentiated: bool = False  # `autograd.grad` goes through what they made, and fails if that is a constant


@dataclass(frozen=True)
class SecondBackward:
    used_at: Frames
    step: int  # how often that line has run
    freed_at: Frames = ()  # empty if no earlier call is known to have reached the graph
    is_sure: bool = True  # of which call that was
    repeats: bool = False  # the failing line has already run since the old graph was made
    is_same_loss: bool = False
    weights: OldWeights = OldWeights()
    others_are_updated: bool = False  # weights that the freed part does not lead to, since the first backward
    # Whether each loss also reaches the weights of an optimizer that has none of the old ones, and the same in both.
    first_trains_others: bool = False
    second_trains_others: bool = False
    share_others: bool = False
    carriers: list[list[Variable]] = field(default_factory=lambda: [[]])  # as `CurrentGraph.carriers` gives them
    shared: list[list[Variable]] = field(default_factory=list)  # the names of each topmost tensor in both graphs
    graph_holders: dict[str, str] = field(default_factory=dict)
    has_checkpoints: bool = False  # reentrant ones, each of which runs a backward of its own
