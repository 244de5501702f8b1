"""Maps a file over part of another process's memory, by having it call mmap under ptrace."""

import ctypes
import errno
import mmap
import os
import signal
from contextlib import suppress

from caisson_lib.base.libc import checked, libc

# From sys/ptrace.h.
_GETREGS, _SETREGS, _DETACH, _SYSCALL = 12, 13, 17, 24
_SEIZE, _INTERRUPT, _GET_SYSCALL_INFO = 0x4206, 0x4207, 0x420E
_TRACESYSGOOD, _EXITKILL = 1, 1 << 20
_ENTRY, _EXIT = 1, 2
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_SYS_MMAP, _SYSCALL_BYTES = 9, 2
_MAP_FIXED = 0x10
_REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)


class _Registers(ctypes.Structure):
    """x86-64's `user_regs_struct`."""

    _fields_ = [(name, ctypes.c_int64) for name in _REGISTERS.split()]


def map_privately(pid: int, address: int, size: int, descriptor: int) -> None:
    """Blocks. `descriptor` is the process's own, and the process must be one that is trusted.

    The next system call of its main thread is replaced, and then made again. If this process dies
    in between, so does that one.
    """
    _ptrace(_SEIZE, pid, 0, _TRACESYSGOOD | _EXITKILL)
    try:
        _ptrace(_INTERRUPT, pid)
        _run_to(_ENTRY, pid)
        own, call = _Registers(), _Registers()
        for registers in (own, call):
            _ptrace(_GETREGS, pid, 0, ctypes.addressof(registers))
        call.orig_rax, call.rdi, call.rsi, call.r8, call.r9 = (
            _SYS_MMAP,
            address,
            size,
            descriptor,
            0,
        )
        call.rdx, call.r10 = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        _ptrace(_SETREGS, pid, 0, ctypes.addressof(call))
        _ptrace(_SYSCALL, pid)
        _run_to(_EXIT, pid)
        _ptrace(_GETREGS, pid, 0, ctypes.addressof(call))
        own.rax, own.rip = own.orig_rax, own.rip - _SYSCALL_BYTES
        _ptrace(_SETREGS, pid, 0, ctypes.addressof(own))
    finally:
        with suppress(ProcessLookupError):
            _ptrace(_DETACH, pid)
    if call.rax != address:
        raise OSError(-call.rax, f"mmap: {os.strerror(-call.rax)}")


def _run_to(point: int, pid: int) -> None:
    """Until the process stops at the entry to a system call, or at the exit from one."""
    while True:
        # Only a look, so that an exit is left for the process's owner to collect.
        seen = os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if not seen or seen.si_code != os.CLD_TRAPPED:
            raise ProcessLookupError(errno.ESRCH, "the process has ended")
        if seen.si_status == _SYSCALL_STOP:
            kind = ctypes.c_uint8()
            _ptrace(_GET_SYSCALL_INFO, pid, ctypes.sizeof(kind), ctypes.addressof(kind))
            if kind.value == point:
                return
        # Any other stop with no event's number above it is for a signal, which is passed on.
        _ptrace(_SYSCALL, pid, 0, seen.si_status if seen.si_status < _SYSCALL_STOP else 0)


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> None:
    checked(libc.ptrace(request, pid, ctypes.c_void_p(address), ctypes.c_void_p(data)), "ptrace")
