"""Landlock: the files that a sandbox may open."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope

from gradserve_worker.sandbox.confinement import libraries

READ = AccessFS.READ_FILE | AccessFS.READ_DIR
WRITE = READ | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
OWN = (
    WRITE
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_SYM
    | AccessFS.MAKE_SOCK
    | AccessFS.REMOVE_FILE
    | AccessFS.REMOVE_DIR
    | AccessFS.REFER
)
# What libraries read to learn about the machine.
MACHINE = (
    *("/dev/zero", "/dev/random", "/dev/urandom"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/etc/os-release", "/etc/ssl/openssl.cnf"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/sys/vm"),
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/fs/cgroup", "/sys/kernel/mm"),
    *("/usr/share/fonts", "/usr/share/locale", "/usr/share/zoneinfo"),
)
CUDA = ("/proc/driver", "/proc/devices", "/proc/modules", "/sys")
GLOO = ("/sys/bus/pci", "/sys/class/net", "/sys/devices")
DEVICES = Path("/dev")
GPU_NODES = ("nvidia*", "dxg")  # WSL2 has only the last
TRUNCATION_ABI = 3


def guards_truncation() -> bool:
    with suppress(OSError):
        return landlockpy.abi_version() >= TRUNCATION_ABI
    return False


@cache
def common_rules(gpu: bool) -> dict[str, AccessFS]:
    """Those that are the same for every sandbox of a slot."""
    for_cuda = (*CUDA, *libraries.in_the_loaders_cache()) if gpu else ()
    return _for_what_exists(dict.fromkeys((*libraries.installed(), *MACHINE, *for_cuda), READ) | {"/dev/null": WRITE})


def _for_what_exists(rules: dict[str, AccessFS]) -> dict[str, AccessFS]:
    return {
        path: access if Path(path).is_dir() else access & ~AccessFS.READ_DIR
        for path, access in rules.items()
        if os.access(path, os.F_OK)
    }


def restrict(scratch: Path, gpu: bool, *, forks: bool = False, meeting_place: str | None = None) -> None:
    """With a rank's `meeting_place`, TCP is left to seccomp."""
    rules = common_rules(gpu) | {"/proc/self": READ, str(scratch): OWN}
    if gpu:
        rules["/proc/self/task"] = WRITE  # the driver names its threads
        # Listed anew for each sandbox, since some appear only when CUDA is first used.
        nodes = [str(path) for pattern in GPU_NODES for path in DEVICES.glob(pattern)]
        rules |= _for_what_exists(dict.fromkeys(nodes, WRITE | AccessFS.IOCTL_DEV))
    if forks:  # a child can have only what its parent has. Landlock still keeps both from other processes' secrets.
        rules["/proc"] = WRITE if gpu else READ
    if meeting_place is not None:
        rules |= _for_what_exists(dict.fromkeys(GLOO, READ) | {meeting_place: WRITE})
    with Ruleset(
        handled_net=None if meeting_place is None else AccessNet.NONE, scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET
    ) as ruleset:
        for path, access in rules.items():
            with suppress(FileNotFoundError, PermissionError):
                if path.startswith("/proc/") and path != meeting_place:
                    os.open(path, os.O_PATH)  # a rule is tied to an inode, and /proc renews those not held open
                ruleset.allow_path(path, access)
        ruleset.restrict()
