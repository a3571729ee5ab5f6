"""Copying a file of which a trial changes a part."""

import errno
import os
from collections.abc import Iterator

COPY_LIMIT = 2 << 30  # bytes of one file, without its holes
_CHUNK = 1 << 20
_BLOCK = 512  # the unit of `st_blocks`


class TooLarge(OSError):
    """A file that would have to be copied is over the limit."""


def sparse_copy(source: bytes, copy: bytes) -> None:
    """Copies a file and leaves its holes, so that one with much reserved room costs only what it holds."""
    with open(source, "rb", buffering=0) as old, open(copy, "wb") as new:
        status, parts = os.fstat(old.fileno()), list(_filled_parts(old.fileno()))
        if max(status.st_blocks * _BLOCK, sum(end - start for start, end in parts)) > COPY_LIMIT:
            raise TooLarge(errno.EROFS, os.strerror(errno.EROFS))
        new.truncate(status.st_size)
        for start, end in parts:
            new.seek(start)
            for position in range(start, end, _CHUNK):
                new.write(os.pread(old.fileno(), min(_CHUNK, end - position), position))


def _filled_parts(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of data. A file system that knows no holes gives one."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # no data is left
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
