"""Who is listening."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradsan.capture.watcher import Watcher

watchers: "list[Watcher]" = []

# For this many backward calls, a watch also makes the checks that are too slow to leave on without a reason.
CAREFUL_BACKWARDS = 3


def watcher() -> "Watcher | None":
    """The innermost one that this thread started, or else the latest of all."""
    if len(watchers) < 2:
        return watchers[0] if watchers else None
    thread = threading.get_ident()
    return next((each for each in reversed(watchers) if each.thread == thread), watchers[-1])


def blind_spot(sentence: str) -> None:
    """Note, for the closing summary, something that the run used and gradsan cannot see."""
    for listener in watchers:
        if sentence not in listener.blind_spots:
            listener.blind_spots.append(sentence)
