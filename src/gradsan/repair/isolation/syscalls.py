"""The numbers and flags of Linux's file calls."""

import platform

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # as a filter sees them
FIRST_UNKNOWN = 463  # later calls may change files in ways that nothing here foresees

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE = 1

_ON_BOTH = {
    "openat": (257, 56), "newfstatat": (262, 79), "statx": (332, 291), "statfs": (137, 43), "faccessat": (269, 48),
    "faccessat2": (439, 439), "readlinkat": (267, 78), "getdents64": (217, 61), "getcwd": (79, 17),
    "chdir": (80, 49), "fchdir": (81, 50), "mkdirat": (258, 34), "mknodat": (259, 33), "unlinkat": (263, 35),
    "renameat": (264, 38), "renameat2": (316, 276), "linkat": (265, 37), "symlinkat": (266, 36), "fchmod": (91, 52),
    "fchmodat": (268, 53), "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54),
    "utimensat": (280, 88), "truncate": (76, 45), "execve": (59, 221), "bind": (49, 200), "seccomp": (317, 277),
    "ioctl": (16, 29), "openat2": (437, 437), "io_uring_setup": (425, 425), "setxattr": (188, 5),
    "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14), "lremovexattr": (198, 15),
    "fremovexattr": (199, 16), "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11),
    "llistxattr": (195, 12),
}  # fmt: skip
_ONLY_ON_X86 = {
    "open": 2, "creat": 85, "stat": 4, "lstat": 6, "access": 21, "readlink": 89, "mkdir": 83, "mknod": 133,
    "unlink": 87, "rmdir": 84, "rename": 82, "link": 86, "symlink": 88, "chmod": 90, "chown": 92, "lchown": 94,
    "utime": 132, "utimes": 235, "futimesat": 261,
}  # fmt: skip

NUMBERS = {
    "x86_64": {name: x86 for name, (x86, _) in _ON_BOTH.items()} | _ONLY_ON_X86,
    "aarch64": {name: arm for name, (_, arm) in _ON_BOTH.items()},
}.get(platform.machine(), {})
STAT_SIZE = 144 if platform.machine() == "x86_64" else 128
STAT_MODIFIED = 88  # the offset of the time in it
STATX_SIZE, STATFS_SIZE = 256, 120
