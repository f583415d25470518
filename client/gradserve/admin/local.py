"""The whole service, for as long as one program needs it."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

from gradserve.admin import CannotStart, require_server
from gradserve.admin.ending import await_end

if TYPE_CHECKING:
    from gradserve._request.inputs import FilePath
    from gradserve.admin.local_client import LocalClient

START_SECONDS = 600  # the service gives up sooner, and says why
STOP_SECONDS = 150  # more than all its parts may take


def local(*, workers: int | None = None, data_dir: "FilePath | None" = None, **settings: Any) -> "LocalClient":
    """Start Redis, the service and a worker on this machine, and return a client of theirs.

    They stop when the client is closed, or when this program ends, however it ends.

    Where there are keys, the client uses GRADSERVE_API_KEY if that works, else the first seed that does, and else
    acts as the tenant `default`.

    Args:
        workers: The number of CPU slots.
        data_dir: A folder in which jobs and blobs outlive the client. Without it they do not.
        **settings: Any other setting, by its name in lower case: `lease_seconds=5` for GRADSERVE_LEASE_SECONDS.

    Example:
        >>> with gradserve.local(workers=2) as client:
        ...     result = client.grad(model, (x, y), loss="cross_entropy")
    """
    require_server()
    from gradserve_common.settings import Settings

    if unknown := settings.keys() - Settings.model_fields:
        raise TypeError(f"There is no setting {min(unknown)!r}. There are: {', '.join(Settings.model_fields)}.")
    temporary = [] if data_dir else [tempfile.mkdtemp(prefix="gradserve-data-")]
    chosen = {"host": "127.0.0.1", "port": 0, "data_dir": data_dir or temporary[0], "cpu_slots": workers} | settings
    environment = {"GRADSERVE_LOG_LEVEL": "warning", **os.environ}
    environment |= {f"GRADSERVE_{name.upper()}": str(value) for name, value in chosen.items() if value is not None}

    ours, theirs = os.pipe()
    with os.fdopen(ours) as report:
        with os.fdopen(theirs, "w"):
            command = [sys.executable, "-P", "-m", "gradserve.admin", str(os.getpid()), str(theirs), *temporary]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs], start_new_session=True
            )
        try:
            from gradserve.admin.local_client import LocalClient  # while the service starts

            line = _first_line(report, process)
            if not line.startswith("http://"):
                raise CannotStart(line or "The service could not start. It has printed why.")
        except BaseException:
            _stop(process, os.getpid())
            raise
    url, _, key = line.partition(" ")
    return LocalClient(url, key or None, process.pid, partial(_stop, process, os.getpid()))


def _first_line(report: TextIO, process: "subprocess.Popen[bytes]") -> str:
    events = select.poll()
    events.register(report, select.POLLIN)
    for _ in range(START_SECONDS):  # counted, not timed, in case the machine is suspended
        if events.poll(1000):
            return report.readline().strip()
        process.send_signal(signal.SIGCONT)
    return f"The service did not start in {START_SECONDS} s. `gradserve doctor` may say why."


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child, such as a DataLoader's worker
        process.send_signal(signal.SIGUSR1)
        await_end(process, STOP_SECONDS)
