"""Who is listening."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradsan.capture.watcher import Watcher

watchers: "list[Watcher]" = []


def watcher() -> "Watcher | None":
    return watchers[-1] if watchers else None


def blind_spot(sentence: str) -> None:
    """Note, for the closing summary, something that the run used and gradsan cannot see."""
    for listener in watchers:
        if sentence not in listener.blind_spots:
            listener.blind_spots.append(sentence)
