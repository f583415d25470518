import platform
import signal
from contextlib import suppress

import psutil
import pytest

import gradserve
from tests.cluster import eventually, is_running
from tests.worker import faults
from tests.worker.faults import BATCH, assert_serves, marked_line
from tests.worker.processes import at_rest, zygote_of

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors do not trap on it")


def failure_of(client, model, expected, **fields):
    with pytest.raises(expected) as caught:
        client.grad(model(), BATCH, loss="cross_entropy", **fields)
    error, (line, code) = caught.value, marked_line(model)
    assert error.where["file"].endswith("faults.py")
    assert (error.where["line"], error.where["code"].partition("  #")[0]) == (line, code.partition("  #")[0])
    assert f"faults.py, line {line})" in error.message
    assert f"line {line}" in error.traceback
    assert error.hint
    assert not error.retryable
    # A job that is out of time runs again if its worker was kept from running. One that is retried has three attempts.
    assert client.job(error.job_id).record.attempts in ((1, 2) if expected is gradserve.JobTimeout else (1,))
    assert_serves(client)
    return error


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (faults.Segfaults, "SIGSEGV"),
        (faults.SegfaultsInThread, "SIGSEGV"),
        (faults.SegfaultsGoingBack, "SIGSEGV"),
        (faults.Aborts, "SIGABRT"),
        (faults.Terminates, "SIGTERM"),
        pytest.param(faults.OverflowsDividing, "SIGFPE", marks=x86_only),
    ],
)
def test_a_signal_is_named_with_its_line(client, model, name):
    assert failure_of(client, model, gradserve.Crashed).details == {"signal": name}


def test_a_crash_names_the_class_and_the_method(client):
    assert failure_of(client, faults.Segfaults, gradserve.Crashed).message.startswith(
        "The job died of SIGSEGV in Segfaults.act ("
    )


@pytest.mark.parametrize(
    ("model", "status"), [(faults.ExitsPolitely, 0), (faults.ExitsAtOnce, 0), (faults.ExitsInC, 3)]
)
def test_an_exit_with_no_result_is_a_crash(client, model, status):
    assert failure_of(client, model, gradserve.Crashed).details == {"exit_status": status}


@pytest.mark.parametrize(("model", "text"), [(faults.Raises, "no such head"), (faults.Recurses, "RecursionError")])
def test_an_exception_is_the_models(client, model, text):
    assert text in failure_of(client, model, gradserve.ModelError).message


@pytest.mark.parametrize("model", [faults.Sleeps, faults.Spins])
def test_a_hang_gives_the_line_it_was_stuck_on(client, model):
    assert failure_of(client, model, gradserve.JobTimeout, limits={"run_s": 2.5}).details == {"limit_s": 2.5}


@pytest.mark.parametrize("model", [faults.AllocatesAtOnce, faults.Leaks, faults.LeaksInPython])
def test_running_out_of_memory_gives_the_limit_and_the_peak(client, model):
    details = failure_of(client, model, gradserve.OutOfMemory, limits={"memory_mib": 300}).details
    assert details["limit_mib"] == 300
    assert details["peak_mib"] < 100 if model is faults.AllocatesAtOnce else 250 < details["peak_mib"] < 600


def test_a_limit_above_the_workers_own_is_lowered_with_a_warning(client):
    (warning,) = assert_serves(client, limits={"run_s": 1e6}).warnings
    assert "limits.run_s" in warning
    assert "3600" in warning


def sleeping_job(client):
    job = client.submit("grad", faults.Sleeps(), BATCH, loss="cross_entropy")
    return job, psutil.Process(int(eventually(job.logs).split()[-1]))


def test_canceling_kills_the_sandbox_and_keeps_the_log(client):
    job, sandbox = sleeping_job(client)
    assert client.workers()[0].busy
    assert job.cancel()
    with pytest.raises(gradserve.Canceled):
        job.result()
    eventually(lambda: not is_running(sandbox))
    assert_serves(client)
    assert job.status == "canceled"
    assert "falling asleep" in job.logs()


def test_a_sandbox_killed_from_outside_is_a_crash(client):
    job, sandbox = sleeping_job(client)
    sandbox.kill()
    with pytest.raises(gradserve.Crashed, match="SIGKILL"):
        job.result()
    assert_serves(client)


def test_a_sandbox_that_died_while_idle_costs_no_job(client):
    zygote, shared = zygote_of(client), gradserve.Layers([{"type": "Linear", "args": [4, 2]}])
    client.grad(shared, BATCH, loss="cross_entropy")
    for sandbox in zygote.children():
        with suppress(psutil.NoSuchProcess):
            sandbox.send_signal(signal.SIGKILL)
    at_rest(zygote)  # it has told the worker
    for model in (shared, faults.Prints()):
        assert client.grad(model, BATCH, loss="cross_entropy").record.attempts == 1


def test_an_error_in_a_source_file_quotes_it(client, tmp_path):
    (tmp_path / "réseau.py").write_text(
        "import ctypes, torch\n\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        return ctypes.string_at(0)\n"
    )
    with pytest.raises(gradserve.Crashed) as caught:
        client.grad(gradserve.Source(tmp_path / "réseau.py", "Net", args=[4, 2]), BATCH, loss="cross_entropy")
    assert caught.value.message == "The job died of SIGSEGV in Net.forward (réseau.py, line 5)."
    assert caught.value.where == {
        "file": "réseau.py",
        "line": 5,
        "function": "forward",
        "code": "return ctypes.string_at(0)",
    }
