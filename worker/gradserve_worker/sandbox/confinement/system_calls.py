"""seccomp: the system calls that a sandbox may make. Any other fails with EPERM, x32's included.

Nothing here relies on a Landlock newer than its first ABI, which covers neither signals, sockets nor truncation.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import termios
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from seccompy import Action, ArgCmp, CmpOp, Filter

from gradserve_worker.sandbox.linux import LIBC, PR_SET_PDEATHSIG, checked

# Those that name a path are Landlock's to judge. The rest reach only the process and its own descriptors.
HARMLESS = """
    futex read write mmap munmap mprotect madvise brk mremap close lseek sched_yield
    pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 sendfile copy_file_range splice
    recvmsg recvfrom sendmsg sendto shutdown getsockname getpeername getsockopt setsockopt
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir umask creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    link linkat symlink symlinkat ftruncate fallocate fsync fdatasync fadvise64 readahead flock
    dup dup2 dup3 close_range pipe pipe2 memfd_create eventfd eventfd2 timerfd_create timerfd_settime timerfd_gettime
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    msync mincore mlock mlock2 munlock mbind get_mempolicy set_mempolicy membarrier
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall
    pause alarm getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    set_robust_list set_tid_address rseq futex_waitv arch_prctl exit exit_group wait4 waitid
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups capget
    getrlimit setrlimit getrusage getpriority getrandom getcpu uname sysinfo
    sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min
"""
# Errors that make the caller fall back. The first two keep their flags in memory, where a filter cannot read them.
ABSENT = {
    errno.ENOSYS: "clone3 openat2",
    errno.ENOTSUP: "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr",
}
CLONE_THREAD, CLONE_NAMESPACES = 0x10000, 0x7E020000
# Descriptors, flags, locks and seals. Not F_SETOWN, F_SETSIG, F_SETLEASE or F_NOTIFY, which signal or stall others.
FCNTLS = (*range(8), 36, 37, 38, 1030, 1032, 1033, 1034)
TCGETS2 = 0x802C542A
IOCTLS = (
    *(termios.TCGETS, TCGETS2, termios.TIOCGWINSZ),
    *(termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.FIONCLEX),
)
# NVIDIA's driver's, the two that unified memory's numbers fall in, and WSL2's.
GPU_IOCTL_TYPES = (0x4600, 0x0000, 0x0700, 0x4700)
# Questions, thread names, timer slack, huge pages and names for mappings. Not PR_SET_PDEATHSIG.
PRCTLS = (2, 3, 15, 16, 21, 23, 29, 30, 39, 41, 42, 51, 64, 0x41555856, 0x53564D41)
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38
SECCOMP_CALL, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC = {"x86_64": 317, "aarch64": 277}, 1, 1
ON_A_PROCESS = ("prlimit64", "kill", "tgkill", "sched_setaffinity", "getpgid", "getsid")
# What a nursery's child needs to make itself a sandbox.
CONFINING = "setsid capset landlock_create_ruleset landlock_add_rule landlock_restrict_self"
OWN_PID = 0x7E57_AB1E  # no process has it; each sandbox writes its own in its place
INSTRUCTION_BYTES = 8


def restrict(gpu: bool, may_truncate: bool, *, all_threads: bool = False) -> None:
    code = program(gpu, may_truncate).replace(struct.pack("I", OWN_PID), struct.pack("I", os.getpid()))
    _load(code, all_threads=all_threads)


def restrict_nursery(gpu: bool, may_truncate: bool) -> None:
    """Its sandboxes inherit this filter, and add their own: a call must pass both."""
    rules = _sandboxes_rules(gpu, may_truncate)
    rules.allow("clone", _argument(0, 0, CLONE_NAMESPACES))
    rules.allow_each("prctl", 0, (PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS))
    for name in (*ON_A_PROCESS, *CONFINING.split()):
        rules.allow(name)
    _load(rules.filter.program)


def _load(code: bytes, *, all_threads: bool = False) -> None:
    buffer = ctypes.create_string_buffer(code)
    described = struct.pack("HP", len(code) // INSTRUCTION_BYTES, ctypes.addressof(buffer))
    checked(LIBC.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    if not all_threads:
        checked(LIBC.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), described))
        return
    numbers = map(ctypes.c_long, (SECCOMP_CALL[platform.machine()], SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC))
    checked(stray := LIBC.syscall(*numbers, described))
    if stray:  # no sandbox may run half confined
        raise RuntimeError(f"thread {stray} cannot take the sandbox's seccomp filter")


@cache
def program(gpu: bool, may_truncate: bool) -> bytes:
    return _sandboxes_rules(gpu, may_truncate).filter.program


def _sandboxes_rules(gpu: bool, may_truncate: bool) -> "_Rules":
    rules = _Rules()
    # The kernel remembers which calls are always allowed, so those with conditions go first.
    for name, flags in (("openat", 2), ("open", 1)):
        # Opening for neither reading nor writing escapes Landlock, and O_TRUNC works on a file opened to be read.
        rules.allow(name, _argument(flags, os.O_RDONLY, os.O_ACCMODE | os.O_TRUNC))
        rules.allow_each(name, flags, (os.O_WRONLY, os.O_RDWR), os.O_ACCMODE)
    rules.allow_each("fcntl", 1, FCNTLS)
    rules.allow_each("ioctl", 1, IOCTLS)
    rules.allow_each("prctl", 0, PRCTLS)
    rules.allow("clone", _argument(0, CLONE_THREAD, CLONE_THREAD | CLONE_NAMESPACES))
    for name in ON_A_PROCESS:
        rules.allow_each(name, 0, (0, OWN_PID))
    rules.allow("setpriority", _argument(0, os.PRIO_PROCESS), _argument(1, 0))
    # Not datagrams, which can be sent to any socket with no `connect`.
    for name in ("socketpair", "socket") if gpu else ("socketpair",):
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            rules.allow(name, _argument(0, socket.AF_UNIX), _argument(1, kind, 0xF))
    if gpu:
        rules.allow_each("ioctl", 1, GPU_IOCTL_TYPES, 0xFF00)
        rules.allow("bind")
        rules.allow("listen")
        rules.filter.errno("connect", errno.ENOENT)  # the driver looks for MPS, and gives up at any other error
    if may_truncate:
        rules.allow("truncate")
    for name in HARMLESS.split():
        rules.allow(name)
    for error, names in ABSENT.items():
        for name in names.split():
            rules.filter.errno(name, error)
    return rules


class _Rules:
    def __init__(self) -> None:
        self.filter = Filter(default=Action.ERRNO | errno.EPERM)

    def allow(self, name: str, *conditions: ArgCmp) -> None:
        with suppress(ValueError):  # ARM64 lacks the older calls
            self.filter.allow(name, args=conditions)

    def allow_each(self, name: str, index: int, values: Iterable[int], mask: int = 0xFFFF_FFFF) -> None:
        for value in values:
            self.allow(name, _argument(index, value, mask))


def _argument(index: int, value: int, mask: int = 0xFFFF_FFFF) -> ArgCmp:
    """The kernel reads only the low word of each of these."""
    return ArgCmp(index, CmpOp.MASKED_EQ, value, mask)
