"""What counts as frozen, as out of time, and as a second request to stop."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from gradserve_common import liveness
from gradserve_common.liveness import LOOK_SECONDS, Pulse, StopRequests
from tests.cluster import eventually

PROGRAMS = {
    "busy": "while True: pass",
    "ticking": "while True: time.sleep(0.05)",
    "asleep": "time.sleep(1e6)",
    "stopped": "signal.raise_signal(signal.SIGSTOP)",
}
SUSPENDED = """
import asyncio, signal
from gradserve_worker.supervisor.sandboxes.patience import patience

async def main():
    try:
        async with patience(2):
            signal.raise_signal(signal.SIGSTOP)
            await asyncio.sleep(0.2)
            print("in time")
            await asyncio.sleep(60)
    except TimeoutError:
        print("out of time")

asyncio.run(main())
"""


def test_only_a_process_that_never_runs_is_still():
    commands = {name: f"import signal, time\nprint(flush=True)\n{code}" for name, code in PROGRAMS.items()}
    processes = {
        name: subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for name, code in commands.items()
    }
    try:
        for process in processes.values():
            process.stdout.readline()
        eventually(lambda: psutil.Process(processes["asleep"].pid).status() == psutil.STATUS_SLEEPING)
        eventually(lambda: psutil.Process(processes["stopped"].pid).status() == psutil.STATUS_STOPPED)
        pulses = {name: Pulse(process.pid) for name, process in processes.items()}
        for _ in range(4):
            time.sleep(LOOK_SECONDS)
            for pulse in pulses.values():
                pulse.look()
    finally:
        for process in processes.values():
            process.kill()
            process.communicate()
    assert {name for name, pulse in pulses.items() if pulse.still_s} == {"asleep", "stopped"}
    assert {name for name, pulse in pulses.items() if pulse.stopped_s} == {"stopped"}


def test_a_suspension_does_not_use_up_a_deadline():
    with subprocess.Popen([sys.executable, "-c", SUSPENDED], stdout=subprocess.PIPE, text=True) as process:
        eventually(lambda: liveness.is_stopped(process.pid))
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "in time\nout of time\n"


@pytest.mark.parametrize(
    ("signals", "is_late", "is_urgent"),
    [
        ("TERM TERM", False, True),
        ("INT INT", False, True),
        ("TERM INT", True, True),
        ("USR1 TERM TERM", False, True),
        ("TERM INT HUP", False, False),
        ("HUP HUP", True, False),
        ("TERM USR1", True, False),
        ("USR1 TERM", True, False),
    ],
)
def test_which_signals_are_a_second_request(signals, is_late, is_urgent, monkeypatch):
    monkeypatch.setattr(liveness, "ECHO_SECONDS", -1 if is_late else 60)
    requests = StopRequests()
    for name in signals.split():
        requests.hear(signal.Signals[f"SIG{name}"])
    assert requests
    assert requests.is_urgent == is_urgent
