"""A traceback's frames, as Python, IPython, Colab, rich and pytest print them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from gradsan.logs.lines import Line
from gradsan.model.findings import Frame

_QUOTE = '["\u201c\u201d]'  # forums curl them
_PLAIN = re.compile(
    rf"File ?{_QUOTE}(?P<file>[^\"\u201c\u201d]+){_QUOTE}, ?line ?(?P<line>\d{{1,9}}),? ?in ?(?P<function>\S+)"
)
_OPENS_PLAIN = re.compile(rf"File ?{_QUOTE}")
_OTHERS = [
    re.compile(pattern)
    for pattern in (
        r"\s*(?P<file>(?:Cell|Input) In ?\[\d+\]), (?:line (?P<line>\d{1,9})|in <cell line)"
        r"(?:, in (?P<function>[\w.<>]+))?",
        r"\s*File (?P<file>\S.*?):(?P<line>\d{1,9}), in (?P<function>[\w.<>]+)",
        r"\s*\[(?P<file>[^\]]+)\]\(https?://[^)]*\) in (?P<function>[\w.<>]+)",
        r"\s*(?P<file><ipython-input-[\w-]+>|\S[^:]*(?::\\[^:]*)?\.py) in (?P<function>[\w.<>]+)",
        r"(?:\u2502 )?(?P<file>(?:\w:)?[^\s:\u2502][^:\u2502]*\.py):(?P<line>\d{1,9}):? in (?P<function>[\w.<>]+)",
    )
]
_POINTED = re.compile(r"\s*(?:-*> ?|\u2502 \u2771 +)(\d{1,9}) (.*)")  # the current line, among those around it
_CONTEXT = re.compile(r"\s*(?:\u2502|\d+(?: |$)|\(\.\.\.|$)")
_NOT_SOURCE = re.compile(
    r"\s*(?:[\^~]+\s*$|\w*(?:Error|Warning|Exception)\b|Traceback |\((?:function|Triggered|print_))"
)
_DIGITS = str.maketrans("", "", "0123456789")
_REST_OF_NAME = re.compile(r"\w*>?(?<=.)")
_MOST_WRAPS = 4
_TORCHSCRIPT_CONTEXT = 6  # lines
_LONGEST_FRAME = 400
_REACH = 64  # lines from a frame to its source, when ranks interleave


def frames(lines: Sequence[Line]) -> Iterator[tuple[int, Frame]]:
    """Each frame, with the index of its first line."""
    for index, line in enumerate(lines):
        text = line.text
        if "File" in text and _OPENS_PLAIN.search(text):
            if frame := _plain(lines, index):
                yield index, frame
        elif (" in " in text or "In[" in text) and len(text) < _LONGEST_FRAME:
            matches = filter(None, (pattern.match(text) for pattern in _OTHERS))
            yield from ((index, _with_context(found, _following(lines, index))) for found in islice(matches, 1))


def _following(lines: Sequence[Line], index: int) -> Iterator[str]:
    """The next lines of the same process."""
    later = range(index + 1, min(index + _REACH, len(lines)))
    return (lines[at].text for at in later if lines[at].process == lines[index].process)


def _plain(lines: Sequence[Line], index: int) -> Frame | None:
    text, last = lines[index].text, index
    for following in lines[index + 1 : index + 1 + _MOST_WRAPS]:
        whole = _PLAIN.search(text) and not _REST_OF_NAME.fullmatch(following.text)
        if whole or _OPENS_PLAIN.search(following.text):
            break
        text, last = text + following.text, last + 1
    if not (found := _PLAIN.search(text)):
        return None
    if scripted := _in_torchscript(_following(lines, last)):
        if found["file"].startswith(("<string>", "code/__torch__")):  # TorchScript's own
            return None
        return Frame(found["file"], int(found["line"]), function=found["function"], text=scripted)
    source = text[found.end() :].strip() or _without_prefix(next(_following(lines, last), ""), text[: found.start()])
    usable = not (_NOT_SOURCE.match(source) or _OPENS_PLAIN.search(source))
    return Frame(found["file"], int(found["line"]), function=found["function"], text=source.strip() if usable else "")


def _in_torchscript(following: Iterator[str]) -> str:
    """TorchScript prints some lines of source, and marks the current one from below."""
    for text, below in pairwise(islice(following, _TORCHSCRIPT_CONTEXT)):
        if 'File "' in text:
            break
        if below.rstrip().endswith("<--- HERE"):
            return text.strip()
    return ""


def _without_prefix(text: str, prefix: str) -> str:
    """Takes off a timestamp or a logger's name that is shaped like the one on the line above."""
    prefix = prefix.rstrip()
    return text[len(prefix) :] if text[: len(prefix)].translate(_DIGITS) == prefix.translate(_DIGITS) else text


def _with_context(found: re.Match[str], following: Iterator[str]) -> Frame:
    line, source = int(found.groupdict().get("line") or 0), ""
    for position, text in enumerate(following):
        if pointed := _POINTED.match(text):
            line, source = int(pointed[1]), pointed[2].replace("\u2502", " ")
            break
        if not _CONTEXT.match(text):
            source = text if position == 0 and not _NOT_SOURCE.match(text) else ""
            break
    function = found["function"] or ""
    return Frame(
        found["file"], line, function="<module>" if function in ("", "<cell") else function, text=source.strip()
    )
