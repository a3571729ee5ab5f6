"""From a second backward to its finding: the cure that fits, the line to change, and the events in order."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from gradsan.detectors.freed_graph.events import Cure, SecondBackward
from gradsan.edits import carriers, sums
from gradsan.edits.carriers import Carrier
from gradsan.edits.timeline import calls
from gradsan.model.findings import Finding, Site
from gradsan.source import aliases
from gradsan.source.nodes import SourceNode, call_chain
from gradsan.source.sites import shown, site_of

CODE = "freed-graph"

# The headline and the cure, in which `{name}` is the variable that holds the old graph.
WORDS = {
    Cure.CUT_STATE: (
        "{name} carries the graph of an earlier step, which that step's backward has freed",
        "detach {name} between steps, or start it afresh",
    ),
    Cure.MAKE_CONSTANT: (
        "{name} is computed once, and the first backward through it has freed its graph",
        "detach {name} where it is made, since {why_constant}",
    ),
    Cure.COMPUTE_EACH_STEP: (
        "{name} is computed once, and the first backward through it has freed its graph",
        "compute {name} in each step, since the weights that it comes from are trained through it",
    ),
    Cure.RESTART_SUM: (
        "{name} is added to after its backward, so it still includes the terms whose graph is freed",
        "start {name} afresh for the second pass",
    ),
    Cure.DETACH_IN_FIRST: (
        "two losses share {name}, and the first one's backward has freed its graph",
        "detach {name} in the first loss, which trains other weights than those that it comes from",
    ),
    Cure.DETACH_IN_SECOND: (
        "two losses share {name}, and the first one's backward has freed its graph",
        "detach {name} in the second loss, which trains other weights than those that it comes from",
    ),
    Cure.COMPUTE_AGAIN: (
        "two losses share {name}, and the first one's backward has freed its graph",
        "compute {name} again after the update, or add the losses and call backward once",
    ),
    Cure.KEEP_GRAPH: (
        "two backward calls go through {name}, and the first has freed its graph",
        "keep the graph in the first backward, since no weight of it changes in between, or call backward once",
    ),
    Cure.UNKNOWN: ("backward goes through a graph that has been freed", ""),
}
_OF_CARRIERS = (Cure.CUT_STATE, Cure.MAKE_CONSTANT, Cure.COMPUTE_EACH_STEP)
_UNNAMED = "a result"


def diagnose(fault: SecondBackward) -> Finding:
    used = site_of(fault.used_at, label="needs the graph again" + f", at step {fault.step}" * (fault.step > 1))
    freed = site_of(fault.freed_at, label=("frees" if fault.is_sure else "probably frees") + " the graph")
    finding = Finding(CODE, "", uses=[used] if used else [], may_have_been_caught=True)
    finding.graph_holders = fault.graph_holders
    first, second = (call_chain(site) if site else [] for site in (freed, used))
    carried = carriers.choose(fault.carriers)
    shared = [carriers.locate(names) for names in fault.shared]
    cure = _cure(fault, carried, second) if freed else Cure.UNKNOWN

    named = carried if cure in _OF_CARRIERS else [carriers.best_known(names) for names in shared if names] or carried
    if freed and used and freed.place == used.place and fault.freed_at == fault.used_at:
        freed = replace(freed, label=f"its earlier run {freed.label}")
    stored = [_site(each.store.statement, _stored_label(each, cure)) for each in named if each.store]
    stored = [] if cure is Cure.RESTART_SUM else list({site.place: site for site in stored}.values())
    before = _uses(first, shared, "the first loss takes it here") if cure is Cure.DETACH_IN_FIRST else []
    after = [] if before or fault.repeats else _in_second_loss(cure, second, shared)
    finding.events = [*stored, *before, *filter(None, [freed]), *after]
    to_change = stored if cure in _OF_CARRIERS else [] if cure is Cure.KEEP_GRAPH else [*before, *after] or stored
    finding.causes = to_change or [*filter(None, [freed])] or finding.uses

    name = carriers.listed(named[:3]) or _UNNAMED
    why_constant = "each step runs its network again" if fault.weights.are_run_again else "its weights are not updated"
    headline, advice = (text.format(name=name, why_constant=why_constant) for text in WORDS[cure])
    finding.message = "backward is called twice on one loss" if fault.is_same_loss else headline
    notes = {"cure": advice, "retain": _about_retaining(fault, cure), "unsure": _doubt(fault, cure, named)}
    finding.notes = {topic: text for topic, text in notes.items() if text}
    finding.observed = {
        "cure": cure.value,
        "carriers": [each.variable.to_json() for each in carried],
        "shared": [[variable.to_json() for variable in names] for names in fault.shared],
        "is_constant": cure is Cure.MAKE_CONSTANT,
        "freed_by": finding.events.index(freed) if freed else None,
    }
    return finding


def _cure(fault: SecondBackward, carried: Sequence[Carrier], second: Sequence[SourceNode[ast.AST]]) -> Cure:
    weights = fault.weights
    are_updated = weights.are_updated or weights.may_be_updated
    is_same_statement = shown(fault.freed_at)[-1:] == shown(fault.used_at)[-1:]  # though called from elsewhere
    if any(carrier.is_handed_on and (fault.repeats or (is_same_statement and carrier.is_read)) for carrier in carried):
        return Cure.CUT_STATE
    if fault.repeats:
        if are_updated or (weights.have_optimizer and not fault.others_are_updated and _outlives_update(carried)):
            return Cure.MAKE_CONSTANT if weights.are_run_again else Cure.COMPUTE_EACH_STEP
        if weights.have_optimizer and fault.others_are_updated and any(map(_is_read_after_loop, carried)):
            return Cure.DETACH_IN_FIRST
        is_constant = fault.others_are_updated or (fault.second_trains_others and not weights.have_optimizer)
        return Cure.MAKE_CONSTANT if is_constant and not weights.are_differentiated else Cure.KEEP_GRAPH
    if second and sums.continued_sum(second[0]):
        return Cure.RESTART_SUM
    if are_updated:
        return Cure.DETACH_IN_SECOND if fault.second_trains_others else Cure.COMPUTE_AGAIN
    is_discarded = weights.lost_gradient and (fault.others_are_updated or fault.first_trains_others)
    return (
        Cure.DETACH_IN_FIRST if is_discarded or (fault.others_are_updated and fault.share_others) else Cure.KEEP_GRAPH
    )


def _outlives_update(carried: Sequence[Carrier]) -> bool:
    """Whether a loop that does not compute it has a `step`, which gradient accumulation has not yet come to."""
    loops = ((each.store, loop) for each in carried if each.store for loop in each.step.call.loops)
    return any(not store.statement.is_in(loop) and any(calls(loop, "step")) for store, loop in loops)


def _is_read_after_loop(carrier: Carrier) -> bool:
    """Whether a loss beyond the repeated one may still need its graph, as a generator's does after the critic's."""
    call = carrier.step.call
    if carrier.variable.attribute or not call.loops:
        return True
    later = (call.at(node) for node in call.scope_nodes() if isinstance(node, ast.stmt))
    end = call.at(call.loops[0]).end
    return any(each.start > end and carrier.variable.path in aliases.reads(each.node) for each in later)


def _stored_label(carrier: Carrier, cure: Cure) -> str:
    verb = "is stored" if cure is Cure.CUT_STATE else "is computed once" if cure in _OF_CARRIERS else "is computed"
    return f"`{carrier.shown}` {verb} here, with its graph"


def _in_second_loss(
    cure: Cure, chain: Sequence[SourceNode[ast.AST]], shared: Sequence[Sequence[Carrier]]
) -> list[Site]:
    if cure is Cure.RESTART_SUM and (continued := sums.continued_sum(chain[0])):
        return [_site(continued.adding, "adds to the loss that was backpropagated")]
    uses = [] if cure is Cure.KEEP_GRAPH else _uses(chain, shared, "the second loss takes it here")
    # Only the nearest to the loss is computed again; an earlier one may only draw a sample from it.
    return uses[-1:] if cure is Cure.COMPUTE_AGAIN else uses


def _uses(chain: Sequence[SourceNode[ast.AST]], shared: Sequence[Sequence[Carrier]], label: str) -> list[Site]:
    return [_site(use, label) for names in shared for use in carriers.uses_in_loss(chain, names)]


def _site(spot: SourceNode[ast.expr | ast.stmt], label: str) -> Site:
    return Site.at(carriers.frame_of(spot), label)


def _about_retaining(fault: SecondBackward, cure: Cure) -> str:
    if cure is Cure.CUT_STATE:
        return "`retain_graph=True` is no cure: the graph would grow with each step, and hold weights that are updated"
    if fault.weights.are_updated and cure is not Cure.UNKNOWN:
        return "`retain_graph=True` is no cure: the graph's weights have been updated since"
    return ""


def _doubt(fault: SecondBackward, cure: Cure, named: Sequence[Carrier]) -> str:
    if cure is Cure.UNKNOWN and fault.has_checkpoints:
        return (
            "no earlier call freed it, but each reentrant checkpoint runs a backward of its own, which frees the graph "
            "of any tensor that its function reads without being passed it; pass it, or set `use_reentrant=False`"
        )
    if cure is Cure.UNKNOWN:
        return "the backward that freed it was not seen"
    if not named:
        return "no variable was found that holds the old graph"
    if any(carrier.variable.held == "derived" for carrier in named):
        return "the variable had been set again by then, so it is known from the source and from what it holds now"
    return ""
