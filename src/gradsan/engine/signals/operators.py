"""Which operators write, and to which of their arguments."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from gradsan.engine import compat
from gradsan.engine.program.unwrapped_writes import ELEMENTARY
from gradsan.model.events import Channel

# These change neither a value nor the version, whatever their schemas say.
_HARMLESS = {"detach_", "record_stream", "requires_grad_", "retain_grad", "rename_", "set_data", "_coalesced_"}
_SAVE_NOTHING = {"copy_", "fill_", "add_", "sub_"}
_RESHAPES = {"as_strided_", "resize_", "resize_as_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
# These update the running statistics, and their schemas do not say so.
_BATCH_NORMS = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts",
}
# These write only their own temporaries, but so often that one kernel which switches watching off is cheaper.
_SELF_CONTAINED = {
    *(f"aten::{layer}{form}" for layer in ("gru", "lstm", "rnn_tanh", "rnn_relu") for form in ("", "_cell")),
    *("aten::dropout", "aten::feature_dropout", "aten::multinomial", "aten::normal.Tensor_Tensor"),
    *("aten::l1_loss", "aten::binary_cross_entropy", "aten::binary_cross_entropy_with_logits"),
    *("aten::mean", "aten::max.dim", "aten::min.dim", "aten::isclose", "aten::cosine_similarity"),
    *("aten::rms_norm", "aten::linalg_solve", "aten::linalg_inv", "aten::scaled_dot_product_attention"),
    *("aten::_linalg_det", "aten::_linalg_slogdet", "aten::linalg_matrix_exp", "aten::cholesky_solve"),
    *("aten::_trilinear", "aten::alpha_dropout", "aten::aminmax", "aten::quantile", "aten::embedding_bag"),
    *(f"aten::{loss}_loss" for loss in ("cosine_embedding", "hinge_embedding", "margin_ranking", "triplet_margin")),
}
# Collectives declare no write either. Those named with a trailing underscore write their first argument.
_COLLECTIVES = "c10d::"
_BARRIER = "c10d::monitored_barrier_"
_FILLED_AFTER_SAVING = "noise"  # RReLU saves it first, and then draws it


@dataclass(frozen=True)
class Operator:
    name: str
    channel: Channel
    written: tuple[tuple[int, str], ...] = ()  # position and name
    tensors: tuple[int, ...] = ()  # where else a tensor goes, which the dispatcher may have wrapped around a number
    only_if: int | None = None  # the position of a flag without which nothing is written

    @cached_property
    def may_save(self) -> bool:
        """Whether it may save a tensor that it then writes, as `y *= y` does."""
        return self.channel is Channel.OP and self.name not in _SAVE_NOTHING

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.only_if is not None and not args[self.only_if]:
            return []
        found: list[Tensor] = []
        for position, name in self.written:
            value = args[position] if position < len(args) else kwargs.get(name)
            if isinstance(value, Tensor):
                found.append(value)
            elif value:
                found += tensors_in(value)
        return found


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def operator_of(schema: Any) -> Operator | None:
    """None for an operator that needs no kernel."""
    qualified: str = schema.name
    hidden = qualified in _BATCH_NORMS or qualified.startswith(_COLLECTIVES)
    self_contained = not (
        schema.is_mutable or _SELF_CONTAINED.isdisjoint((qualified, f"{qualified}.{schema.overload_name}"))
    )
    name = qualified.partition("::")[2]
    if not (schema.is_mutable or hidden or self_contained) or name in _HARMLESS:
        return None
    arguments = schema.arguments
    names = [argument.name for argument in arguments]
    written = [at for at, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write]
    channel, only_if = Channel.OP, None
    if "c10d" in qualified:
        channel = Channel.COLLECTIVE
        written = written or ([0] if name.endswith("_") and qualified != _BARRIER else [])
    elif "batch_norm" in name and not schema.overload_name.endswith("out"):
        channel, only_if = Channel.BATCH_NORM, names.index("training") if "training" in names else None
        written = [at for at, argument in enumerate(names) if argument in ("running_mean", "running_var")]
    elif name.startswith("rrelu"):
        written = [at for at in written if names[at] != _FILLED_AFTER_SAVING]
    if name in _RESHAPES:
        channel = Channel.RESHAPE
    elif any(arguments[at].kwarg_only for at in written) and qualified.startswith("aten::"):
        channel = Channel.OUT_ARGUMENT
    if not (written or self_contained or qualified.startswith(_COLLECTIVES)):
        return None
    read = (at for at, argument in enumerate(arguments) if not argument.kwarg_only and at not in written)
    tensors = tuple(at for at in read if str(arguments[at].type) in ("Tensor", "Optional[Tensor]"))
    return Operator(name, channel, tuple((at, names[at]) for at in written), tensors, only_if)


def is_elementary(qualified: str) -> bool:
    return qualified.startswith("aten::") and qualified.removeprefix("aten::").partition(".")[0] in ELEMENTARY


def handle_of(qualified: str) -> Any:
    """None for a name that has kernels but no schema."""
    name, _, overload = qualified.partition(".")
    try:
        return compat.find_operator(name, overload)
    except RuntimeError:
        return None


@cache
def decomposes(qualified: str) -> bool:
    """Whether the operator only calls others, whose writes are then seen."""
    has_kernel = compat.has_kernel
    composite = qualified.startswith("aten::") and has_kernel(qualified, "CompositeImplicitAutograd")
    return bool(composite and not has_kernel(qualified, "CPU"))
