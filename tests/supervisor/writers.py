"""Models that keep `mib` MiB in files, each in another way."""

import ctypes
import mmap
import os
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

MIB = 2**20
LIBC = ctypes.CDLL(None)


def one_file(mib):
    with Path("cache.bin").open("wb") as file:
        for _ in range(mib):
            file.write(bytes(MIB))  # here


def one_hole(mib):
    with Path("cache.bin").open("wb") as file:
        file.truncate(mib * MIB)


def saved_by_torch(mib):
    with tempfile.TemporaryFile() as file:
        for _ in range(mib):
            torch.save(torch.zeros(MIB // 4), file)


def sparse_files(mib):
    for number in range(mib // 8):
        with Path(f"{number}.bin").open("wb") as file:
            file.truncate(8 * MIB)


def small_files(mib):
    for number in range(mib * 256):
        Path(str(number)).write_bytes(b"1")


def deep_and_unreadable(mib):
    for number in range(300):
        Path("beside").mkdir()
        Path("d" * 100).mkdir(0o300 if number == 200 else 0o700)
        os.chdir("d" * 100)
    sparse_files(mib)


def unlinked(mib):
    files = [tempfile.TemporaryFile() for _ in range(mib // 8)]  # noqa: SIM115
    for file in files:
        file.write(bytes(8 * MIB))
    return files


def in_memory(mib):
    for descriptor in [LIBC.memfd_create(b"cache", 0) for _ in range(mib // 8)]:
        os.write(descriptor, bytes(8 * MIB))


def shared_mapping(mib):
    memory = mmap.mmap(-1, mib * MIB)
    for _ in range(mib):
        memory.write(bytes(MIB))
    return memory


def only_mapped(mib):
    for file in unlinked(mib):
        with file:
            LIBC.mmap(None, ctypes.c_size_t(8 * MIB), mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    time.sleep(5)


def one_at_a_time(mib):
    for _ in range(mib // 8):
        unlinked(8)


def linked_and_mapped(mib):
    one_file(mib // 4)
    Path("elsewhere").symlink_to(Path(torch.__file__).parent)
    for number in range(8):
        os.link("cache.bin", f"link{number}")
    with Path("cache.bin").open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Writes(nn.Linear):
    def __init__(self, way, mib):
        super().__init__(2, 2)
        self.way, self.mib, self.kept = globals()[way], mib, []

    def forward(self, x):
        if not self.kept:
            self.kept.append(self.way(self.mib))
        return super().forward(x)
