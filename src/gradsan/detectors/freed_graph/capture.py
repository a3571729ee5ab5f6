"""Explains PyTorch's error about a second backward, from the graph and the calls that came before."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from gradsan.detectors.freed_graph.diagnose import diagnose
from gradsan.detectors.freed_graph.events import OldWeights, SecondBackward
from gradsan.engine import compat
from gradsan.engine.program import graph, graph_owners, stacks
from gradsan.engine.program.current_graph import Call, CurrentGraph
from gradsan.engine.program.graph import Node
from gradsan.engine.session import Session, Subscriptions
from gradsan.engine.shared.earlier_backwards import EarlierBackwards
from gradsan.engine.signals.backward import Backward
from gradsan.engine.values import memory
from gradsan.source import backward_errors


class FreedGraph:
    def __init__(self, session: Session, on: Subscriptions) -> None:
        self._watchers = session.watchers
        self._earlier = on.share(EarlierBackwards)
        self._last_step: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # in backward calls before it
        on.listen(session.steps.finished, self._note_step)
        on.listen(session.backward.failed, self._explain)

    def _note_step(self, optimizer: Optimizer) -> None:
        self._last_step[optimizer] = self._earlier.count

    def _explain(self, backward: Backward, error: BaseException) -> None:
        failure = backward_errors.parse(str(error)) if backward.step and isinstance(error, RuntimeError) else None
        if failure and failure.kind is backward_errors.Kind.FREED_GRAPH:
            with compat.no_torch_function(), compat.no_watching_or_tracing():
                fault = self._observe(backward)
            self._watchers.report(diagnose(fault), error)
            backward.is_explained = True

    def _observe(self, backward: Backward) -> SecondBackward:
        current = CurrentGraph(backward.frame, backward.roots)
        used_at, calls = stacks.resolve(backward.stack), self._earlier.before(backward)
        suspects = self._suspects(current, calls)
        if not suspects:
            has_checkpoints = any(node.name() == "CheckpointFunctionBackward" for node in current.by_number.values())
            return SecondBackward(used_at, backward.step, has_checkpoints=has_checkpoints)
        (first, old), *others = suspects
        last_made = max(map(graph.number, old), default=-1)

        leaves = graph.leaves(current.below(current.roots))
        old_leaves = graph.leaves(current.below(old))
        old_ids = set(map(id, old_leaves))
        optimizers = {*current.owners.trained, *map(graph_owners.weights_of, self._last_step)}
        of_others = {weight for weights in optimizers if not weights & old_ids for weight in weights}
        first_others = of_others & (self._earlier.weights_of(first) or set())
        second_others = of_others & set(map(id, leaves))
        updated = self._updated_since(first, leaves)
        has_optimizer = any(weights & old_ids for weights in optimizers)
        lost_gradient = first.accumulates and bool(old_leaves) and all(map(_has_no_gradient, old_leaves))
        slopes = (call for call in calls if call.keeps_graph and not call.accumulates)
        return SecondBackward(
            used_at,
            backward.step,
            stacks.resolve(first.stack),
            is_sure=bool(old) and (first.survey is not None or all(call.line == first.line for call, _ in others)),
            repeats=any(last_made < call.next_node and call.is_from(backward.stack) for call in calls),
            is_same_loss=[first.root] == list(map(graph.number, current.roots)),
            weights=OldWeights(
                are_updated=bool(updated & old_ids),
                may_be_updated=lost_gradient and not optimizers,
                have_optimizer=has_optimizer,
                lost_gradient=lost_gradient,
                are_run_again=current.runs_again(current.below(old), first),
                are_differentiated=any(old & (current.reached_by(call) or set()) for call in slopes),
            ),
            others_are_updated=bool(updated - old_ids),
            first_trains_others=bool(first_others),
            second_trains_others=bool(second_others),
            share_others=bool(first_others & second_others),
            carriers=current.carriers(old, first),
            shared=list(current.holders(old, first).values()),
            graph_holders=current.owners.layouts(),
        )

    def _suspects(self, current: CurrentGraph, calls: list[Call]) -> list[tuple[Call, set[Node]]]:
        """The calls that may have freed a part of the graph, likeliest first, each with the nodes of that part."""
        known, guessed = [], []
        for call in (call for call in calls if not call.keeps_graph):
            if (reached := current.reached_by(call)) is None:
                older = {node for number, node in current.by_number.items() if number <= call.root}
                weights = self._earlier.weights_of(call)
                takers = [node for node in older if weights is None or current.takes_any(node, weights)]
                reached = current.above(takers) & older
                guessed.append((call, reached))
            else:
                known.append((call, reached))
        # The first call that reaches a node frees it, and a node that saves nothing can be shared without harm.
        found = [(call, old) for call, old in (*reversed(known), *guessed) if any(map(_may_save, old))]
        if not found and not current.is_complete:
            return [(call, set()) for call in calls if not call.keeps_graph][:1]
        return found

    def _updated_since(self, call: Call, leaves: Iterable[Tensor]) -> set[int]:
        stepped = (optimizer for optimizer, count in self._last_step.items() if count >= call.number)
        versions = call.survey.versions if call.survey else {}
        written = {id(leaf) for leaf in leaves if versions.get(id(leaf), leaf._version) != leaf._version}
        return written.union(*map(graph_owners.weights_of, stepped))


def _may_save(node: Node) -> bool:
    """A node of PyTorch's own lists its saved tensors. One that is written in Python or C++ may have any."""
    is_generated = node.name()[-1].isdigit()
    return not is_generated or bool(graph.saved_fields(type(node)))


def _has_no_gradient(leaf: Tensor) -> bool:
    gradient = leaf.grad
    return gradient is None or (memory.is_dense(gradient) and memory.is_readable(gradient) and not gradient.any())


DETECTOR = FreedGraph
