"""Which save is which of a node's fields, such as `result` or `weight`."""

from collections.abc import Iterator
from contextlib import suppress

from torch.autograd.function import BackwardCFunction

from gradsan.engine.program.graph import Node, raw_save, saved_fields
from gradsan.engine.signals.saves import Saves
from gradsan.engine.signals.storage_log import Save


def suspects_of(saves: Saves, node: Node) -> Iterator[tuple[str, Save]]:
    """The node's saves that a judge would see, each with its field. Those in a list of `tensors` have none."""
    for field in saved_fields(type(node)):
        getter = "saved_tensors" if isinstance(node, BackwardCFunction) else f"_saved_{field}"
        with saves.answering() as answers, suppress(RuntimeError, AttributeError):  # freed, or not recomputed
            getattr(node, getter)
        yield from (("" if field == "tensors" else field, save) for save in answers.asked)


def field_of(saves: Saves, node: Node, save: Save) -> str:
    """The field of one of the node's suspect saves."""
    return next((field for field, own in suspects_of(saves, node) if own is save), "")


def fields_of(saves: Saves, node: Node) -> tuple[str, ...]:
    """The fields of a built-in node's saves, in the order in which it unpacks them. They have to be suspect."""
    fields = () if isinstance(node, BackwardCFunction) else saved_fields(type(node))
    return tuple(field for field in fields if _is_hooked(saves, node, field))


def _is_hooked(saves: Saves, node: Node, field: str) -> bool:
    """False for a tensor that was not needed, and for a Python number."""
    if hasattr(saved := raw_save(node, field), "unpack_hook"):
        return saved.unpack_hook is not None
    with saves.answering() as answers, suppress(RuntimeError, AttributeError):  # an early release, or a list
        getattr(node, f"_saved_{field}")
        return bool(answers.asked)
    return True
