"""The kernel's files, and system calls that the standard library lacks, for x86-64."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_NOATIME = 0x400
MS_REC = 0x4000
MS_SHARED = 0x100000
CAP_DAC_OVERRIDE = 1 << 1
CAP_DAC_READ_SEARCH = 1 << 2
CAP_SYS_PTRACE = 1 << 19

_MNT_DETACH = 2
_MCL_CURRENT = 1
_FALLOC_FL_KEEP_SIZE = 1
_SYS_SETGROUPS = 116
_SYS_SETRESUID = 117
_SYS_SETRESGID = 119
_SYS_CAPGET = 125
_SYS_CAPSET = 126
_SYS_PIVOT_ROOT = 155
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_SYS_FSCONFIG = 431
_SYS_FSPICK = 433
_FSPICK_CLOEXEC_EMPTY_PATH = 0x9
_FSCONFIG_SET_FLAG = 0
_FSCONFIG_CMD_RECONFIGURE = 7
_AT_FDCWD = -100
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_CLONE_FS = 0x200
_CLONE_NEWNET = 0x40000000
_CAPABILITY_VERSION = 0x20080522
# CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER and CAP_FSETID.
_FILE_CAPABILITIES = 0x1F
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def mount(source: str, target: str, kind: str, flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def clone_mount(path: str) -> int:
    """A bind mount of a folder that is attached nowhere yet, and so outlasts a change of root."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
    return _checked(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags))


def attach_mount(clone: int, path: str) -> None:
    """Takes what `clone_mount` gave, and closes it."""
    try:
        target = _AT_FDCWD, os.fsencode(os.path.realpath(path))
        _checked(_libc.syscall(_SYS_MOVE_MOUNT, clone, b"", *target, _MOVE_MOUNT_F_EMPTY_PATH))
    finally:
        os.close(clone)


def set_mount_option(root: int, option: str) -> None:
    """Takes the root folder of a mount, which need not be attached anywhere."""
    context = _checked(_libc.syscall(_SYS_FSPICK, root, b"", _FSPICK_CLOEXEC_EMPTY_PATH))
    try:
        for command, key in (
            (_FSCONFIG_SET_FLAG, option.encode()),
            (_FSCONFIG_CMD_RECONFIGURE, None),
        ):
            _checked(_libc.syscall(_SYS_FSCONFIG, context, command, key, None, 0))
    finally:
        os.close(context)


def pivot_root(new_root: str) -> None:
    """Makes a mount the root and detaches the old root, as pivot_root(2) describes."""
    os.chdir(new_root)
    _checked(_libc.syscall(_SYS_PIVOT_ROOT, b".", b"."))
    _checked(_libc.umount2(b".", _MNT_DETACH))
    os.chdir("/")


def ioctl(descriptor: int, request: int, buffer: bytearray) -> None:
    """Lets other threads run, which `fcntl.ioctl` does not with a large buffer."""
    shared = (ctypes.c_char * len(buffer)).from_buffer(buffer)
    _checked(_libc.ioctl(descriptor, ctypes.c_ulong(request), shared))


@cache
def proc() -> int:
    """Held open, since a thread with another root cannot reach /proc."""
    return os.open("/proc", os.O_PATH | os.O_DIRECTORY)


def meminfo() -> dict[bytes, int]:
    """In bytes, by name with its colon."""
    with open("/proc/meminfo", "rb") as file:
        return {words[0]: int(words[1]) << 10 for words in map(bytes.split, file)}


def read_small(path: str) -> bytes:
    """A short file of /proc or /sys, in one read that never waits."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)


def lock_mapped_pages() -> None:
    _checked(_libc.mlockall(_MCL_CURRENT))


def keep_freed_memory(size: int) -> None:
    """Has malloc reuse large buffers, rather than map and fault in each one afresh."""
    _libc.mallopt(_M_MMAP_THRESHOLD, size // 2)
    _libc.mallopt(_M_TRIM_THRESHOLD, size)
    _libc.mallopt(_M_ARENA_MAX, 1)


def set_thread_identity(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Changes this thread alone, where libc would change them all. The saved ids stay root's."""
    _checked(_libc.syscall(_SYS_SETGROUPS, len(groups), (ctypes.c_uint * len(groups))(*groups)))
    _checked(_libc.syscall(_SYS_SETRESGID, gid, gid, 0))
    _checked(_libc.syscall(_SYS_SETRESUID, uid, uid, 0))


def restore_thread_identity() -> None:
    """Supplementary groups stay as they are: they add nothing to root."""
    _checked(_libc.syscall(_SYS_SETRESUID, 0, 0, 0))
    _checked(_libc.syscall(_SYS_SETRESGID, 0, 0, 0))


def raise_thread_file_capabilities() -> None:
    """Lets this thread pass every file permission check, whichever identity it has taken on."""
    _change_capabilities(add=_FILE_CAPABILITIES)


@contextmanager
def thread_capabilities(capabilities: int) -> Iterator[None]:
    """Adds these to what this thread has, for the block."""
    before = _change_capabilities(add=capabilities)
    try:
        yield
    finally:
        _change_capabilities(remove=capabilities & ~before)


def _change_capabilities(add: int = 0, remove: int = 0) -> int:
    """Gives the effective set as it was."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    # Effective, permitted and inheritable, for the low 32 capabilities and then the high.
    sets = (ctypes.c_uint32 * 6)()
    _checked(_libc.syscall(_SYS_CAPGET, header, sets))
    before: int = sets[0]
    sets[0] = (before | add) & ~remove
    _checked(_libc.syscall(_SYS_CAPSET, header, sets))
    return before


def syncfs(descriptor: int) -> None:
    _checked(_libc.syncfs(descriptor))


def reserve(descriptor: int, size: int) -> None:
    """Allocates a file's first bytes without changing its size."""
    start, length = ctypes.c_int64(0), ctypes.c_int64(size)
    _checked(_libc.fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, start, length))


def confine_thread(root: str) -> None:
    """Changes the root of this thread, and of the threads that it starts, for good."""
    _checked(_libc.unshare(_CLONE_FS))
    os.chroot(root)
    os.chdir("/")


@contextmanager
def thread_network(namespace: str) -> Iterator[None]:
    """Moves this thread into a network namespace for the block. A socket stays where it is made."""
    with ExitStack() as stack:
        own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        stack.callback(os.close, own)
        other = os.open(namespace, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, other)
        _checked(_libc.setns(other, _CLONE_NEWNET))
        stack.callback(_libc.setns, own, _CLONE_NEWNET)
        yield


def signalfd(number: int) -> int:
    mask = (ctypes.c_uint64 * 16)(1 << (number - 1))
    return _checked(_libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_init() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(descriptor: int, path: str, mask: int) -> int:
    return _checked(_libc.inotify_add_watch(descriptor, os.fsencode(path), mask))


def inotify_remove_watch(descriptor: int, watch: int) -> None:
    """A watch that the kernel has dropped already is fine."""
    _libc.inotify_rm_watch(descriptor, watch)
