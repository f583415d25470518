"""The limit on open files. Most shells, and Docker, start a process with 1,024: about as many waiting clients."""

import resource
from contextlib import suppress

MOST = 2**20  # some systems allow a billion, and some libraries visit every number up to the limit


def raise_descriptor_limit() -> None:
    """Children inherit it. No code of ours may then use `select()`, which takes only descriptors below 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST if hard == resource.RLIM_INFINITY else min(hard, MOST)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # the system's own bound may be lower than the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
