"""Linux's ban on writing, which needs no privilege and binds a thread and all that it starts."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator

from gradsan.repair.isolation import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_SIGNALS = 1 << 1
_HOLD_FILES = ("shm", "mqueue", "hugepages")  # in /dev


def version() -> int:
    """The version of Landlock's interface, from 1 in Linux 5.13."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError as error:
        why = "it needs Linux 5.13, and a kernel and a container that allow it"
        raise OSError(error.errno, f"Landlock is not available ({why})") from None


def ban_writes(outside: Iterable[bytes]) -> None:
    """Forbids changes anywhere but in these folders and to devices, and from Linux 6.12 signals to other processes."""
    abi = version()
    write = _WRITE_FILE | (_TRUNCATE if abi >= 3 else 0)
    change = write | _REMOVE_AND_MAKE | (_MOVE if abi >= 2 else 0)
    rules = libc.call("syscall", _CREATE_RULESET, struct.pack("QQQ", change, 0, _SIGNALS if abi >= 6 else 0), 24, 0)
    # CUDA names its threads through /proc, and does not start if it can't.
    for path, rights in (dict.fromkeys([b"/proc", *_devices()], write) | dict.fromkeys(outside, change)).items():
        descriptor = os.open(path, os.O_PATH)
        libc.call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.set_option(libc.NO_NEW_PRIVILEGES, 1)
    libc.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)


def _devices() -> Iterator[bytes]:
    """Terminals, GPUs and the like, but no disks."""
    for entry in os.scandir("/dev"):
        mode = entry.stat(follow_symlinks=False).st_mode
        if stat.S_ISCHR(mode) or (stat.S_ISDIR(mode) and entry.name not in _HOLD_FILES):
            yield os.fsencode(entry.path)
