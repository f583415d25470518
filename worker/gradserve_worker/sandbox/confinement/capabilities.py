"""Takes root's powers from a sandbox whose worker runs as root."""

import ctypes

from gradserve_worker.sandbox.linux import LIBC, checked

VERSION_3 = 0x20080522
# Kept, since the libraries may lie in another user's home. Landlock still says what can be read.
READ_AND_SEARCH = 1 << 2


def drop() -> None:
    header = (ctypes.c_uint32 * 2)(VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: the low words, then the high
    checked(LIBC.capget(header, sets))
    if any(sets):
        kept = sets[0] & READ_AND_SEARCH
        checked(LIBC.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))
