"""From a fault that backward met to its finding."""

from collections.abc import Sequence
from dataclasses import replace

from gradsan.detectors.inplace.codes import Code
from gradsan.detectors.inplace.diagnose import causes, origins, sharing, spans, wording
from gradsan.detectors.inplace.events import Fault, WriteEvent
from gradsan.model.events import Channel, SavedBy
from gradsan.model.findings import Finding, Site
from gradsan.source import syntax
from gradsan.source.aliases import Kind
from gradsan.source.sites import shown, site_of

_MOST_CARRIERS = 3
_SILENT = "PyTorch would not have raised: it would have gone on with a wrong gradient"


def diagnose(fault: Fault) -> Finding:
    fault = spans.narrowed(fault)
    first = fault.writes[0] if fault.writes else WriteEvent(())
    writer = shown(first.frames)
    write_sites = _write_sites(fault)
    if write_sites:
        writer = (*writer[:-1], write_sites[0].innermost)
    target = replace(first, frames=writer).target if writer else None
    shares = sharing.between(
        target,
        writer,
        shown(fault.saved_at),
        is_output=fault.saved_as == "output",
        expected=_expected_links(fault, first),
    )
    code = causes.code_of(fault, shares)
    variable = "" if fault.tensor and fault.tensor.name else syntax.name_of(target)
    subject = shares.argument if code == Code.ARGUMENT_WRITE and "." not in variable else variable
    finding = Finding(
        code,
        wording.headline(code, fault, subject, writer[-1].function if writer else "", sharing.kinds_in(target)),
        write_sites,
        _save_sites(fault),
        _origins(code, fault),
        uses=origins.sites_of(fault.used_at, wording.use_label(fault)),
        tensor=fault.tensor,
        silent=fault.silent,
        intact=fault.intact,
        saved_as=fault.saved_as,
        graph_holders=fault.graph_holders,
        observed=dict(fault.observed or {}) | ({"ends_the_run": True} if fault.compiling else {}),
    )
    if fault.rebound_name:
        finding.writes = origins.rebindings(fault.field, fault.saved_at + fault.used_at, "given another value here")
    on_show = [site.innermost for site in (*finding.writes, *finding.saves)]
    finding.aliases = shares.sites(on_show, arguments=code == Code.ARGUMENT_WRITE)
    notes = {
        "shares": shares.sentence("" if sharing.kinds_in(target) else variable),
        "why": wording.why(fault),
        "silent": _SILENT if fault.silent else "",
        "values": wording.values(fault),
        "line": "" if finding.writes else _why_no_line(code, fault),
    }
    finding.notes = {topic: text for topic, text in notes.items() if text}
    return finding


def bare(fault: Fault, error: Exception) -> Finding:
    """The lines alone, for when `diagnose` fails. A bug in gradsan must not cost the user the finding."""
    writes = [site for write in fault.writes for site in origins.sites_of(write.frames, "")]
    code = Code.OVERWRITTEN_OUTPUT if fault.saved_as == "output" else Code.OVERWRITTEN_INPUT
    message = "a tensor is overwritten before backward can use it"
    notes = {"gradsan": f"the diagnosis failed with {error!r}"}
    saves, uses = origins.sites_of(fault.saved_at, ""), origins.sites_of(fault.used_at, "")
    return Finding(code, message, writes, saves, uses=uses, tensor=fault.tensor, notes=notes, silent=fault.silent)


def _save_sites(fault: Fault) -> list[Site]:
    saves = []
    if fault.holder is not SavedBy.ENGINE:
        saves = origins.sites_of(fault.saved_at, wording.save_label(fault), wording.saver(fault))
    inner = origins.sites_of(fault.saved_again_at, "and its gradient is computed from it here")
    return saves + [site for site in inner if all((site.file, site.line) != (each.file, each.line) for each in saves)]


def _write_sites(fault: Fault) -> list[Site]:
    """One site a line, though `x[i] *= 2` or an optimizer's step writes more than once."""
    by_line: dict[object, WriteEvent] = {}
    for write in fault.writes:
        if frames := shown(write.frames):
            site = site_of(frames)
            line = frames[-1].file, frames[-1].line, site and site.line
            known = by_line.setdefault(line, write)
            same_call = shown(known.frames)[-1] == frames[-1] and known.op == write.op
            count = known.count + write.count if same_call and known is not write else max(known.count, write.count)
            widest = max(known, write, key=_end)
            by_line[line] = replace(widest, count=count)
    writes = list(by_line.values())
    labelled = (
        origins.write_site(write, wording.write_label(fault, write, last=write is writes[-1])) for write in writes
    )
    return [site for site in labelled if site]


def _end(write: WriteEvent) -> tuple[int, int]:
    frame = shown(write.frames)[-1]
    return frame.end_line, frame.end_column


def _expected_links(fault: Fault, write: WriteEvent) -> Sequence[Kind]:
    if write.channel is Channel.OUTSIDE:
        return ["numpy"]
    untracked: list[Kind] = ["data", "untracked", "numpy"] if fault.silent else []
    return [*untracked, "detach"] if write.detached and fault.requires_grad else untracked


def _called_by_a_layer(write: WriteEvent) -> bool:
    """As opposed to the program calling `F.embedding` itself."""
    return any("Embedding" in layer for layer in (write.modules[0].type, *write.writer.layers))


def _origins(code: Code, fault: Fault) -> list[Site]:
    sites: list[Site] = []
    for write in fault.writes:
        near = fault.used_at + write.frames
        if module := origins.in_place_module(write):
            sites += origins.of_inplace_flag(module, near)
        elif write.op == "embedding_renorm_" and write.modules and _called_by_a_layer(write):
            sites += origins.constructor(write.modules[0], near, "`max_norm` is set here", "max_norm")
        elif write.modules and write.modules[0].type == "DistributedDataParallel":
            sites += origins.constructor(write.modules[0], near, "broadcasts the buffers at each forward")
    for name, frame in list(fault.carriers.items())[:_MOST_CARRIERS] if code == Code.STALE_GRAPH else ():
        sites.append(Site.at(frame, f"`{name}` carries the graph into the next step"))
    if code == Code.STALE_GRAPH and fault.carried_from != fault.used_at:
        sites += origins.sites_of(fault.carried_from, "this earlier backward kept the graph")
    return list({site.place: site for site in sites}.values())


def _why_no_line(code: Code, fault: Fault) -> str:
    if code == Code.NUMPY_WRITE:
        return "the writing line is not known; it is looked for from the next save on, in the same thread"
    if not fault.saved_at:
        return "the tensor was saved out of gradsan's sight: before the watch, or under torch.func or torch.compile"
    return "the write came from a custom kernel, an unwatched thread, or backward itself adding to a `.grad`"
