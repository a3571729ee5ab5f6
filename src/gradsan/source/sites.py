"""From a call stack to the site that a report shows."""

from collections.abc import Sequence

from gradsan.findings import Frame, Site
from gradsan.source.owners import Owner, owner


def site_of(frames: Sequence[Frame], **details: str) -> Site | None:
    """The site of a stack given outermost first, or None if no frame is the project's or a library's."""
    shown = [frame for frame in frames if owner(frame.file) in (Owner.PROJECT, Owner.LIBRARY)]
    if not shown:
        return None
    own = [index for index, frame in enumerate(shown) if owner(frame.file) is Owner.PROJECT]
    at = own[-1] if own else len(shown) - 1
    return Site(**vars(shown[at]) | details, stack=tuple(shown[at:]), callers=tuple(reversed(shown[:at])))
