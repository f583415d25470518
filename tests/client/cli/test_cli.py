import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

from gradserve import Source
from gradserve.cli.display import follow
from tests.cluster import free_port
from tests.service.line_job import SOURCE

PROGRAM = [sys.executable, "-m", "gradserve"]
RUN = ["run", "grad", "--model", "line.py:Line", "--loss", "mse", "--data"]


@pytest.fixture(autouse=True)
def _project(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRADSERVE_URL", client.url)
    (tmp_path / "line.py").write_bytes(SOURCE)
    (tmp_path / "empty").mkdir()
    (tmp_path / "data").mkdir()
    for name, x in [("a2", 1.0), ("a10", 2.0), ("b1", 3.0)]:
        np.savez(tmp_path / "data" / name, input=[x], target=[0.0])


def cli(*arguments, exits=0):
    done = subprocess.run([*PROGRAM, *arguments], capture_output=True, text=True)
    assert done.returncode == exits, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if exits else done.stdout


def test_help_imports_no_torch():
    imports = subprocess.run([sys.executable, "-Ximporttime", *PROGRAM[1:], "--help"], capture_output=True, text=True)
    assert "serve" in imports.stdout
    assert not {"torch", "httpx", "pydantic"} & {line.split()[-1] for line in imports.stderr.splitlines()}


def test_run_takes_a_folder_in_natural_order_and_the_job_can_be_found_again():
    record = json.loads(cli(*RUN, "data", "--wrt", "both", "--tag", "from-cli", "--out", "out", "--json"))
    result = safetensors.numpy.load_file("out")
    assert result["input_grad"] == pytest.approx([8 / 3, 16 / 3, 8])
    assert record["id"] in cli("jobs", "--tag", "from-cli")
    assert "grad/w" in cli("show", record["id"])
    assert cli("logs", record["id"]) == "forward ran\n" * 3
    assert "already succeeded" in cli("cancel", record["id"])


def test_each_field_is_an_option_of_its_own_type(client):
    options = ["--per-sample", "--seed", "7", "--tags", "1", "--tag", "two", "--limits", '{"run_s": 60}', "--json"]
    record = json.loads(cli(*RUN, "data", *options))
    assert (record["seed"], record["tags"], record["tensors"]["grad/w"]["shape"][0]) == (7, ["1", "two"], 3)
    assert "k: there is no such field in a grad job" in cli(*RUN, "data", "-k", "2", exits=2)


def test_a_result_saved_under_the_name_of_another_format_is_pointed_out(client, tmp_path, capsys):
    job = client.submit("grad", Source("line.py", "Line"), "data/a2.npz", loss="mse")
    for name, is_misleading in [("out.safetensors", False), ("out.pt", True)]:
        follow(job, tmp_path / name, None, as_json=True, cancel_if_interrupted=False)
        assert ("safetensors.torch.load_file" in capsys.readouterr().err) == is_misleading


def test_a_detached_job_can_be_canceled():
    job = cli(*RUN, "data", "--device", "cuda", "--detach").strip()
    assert "is canceled" in cli("cancel", job)
    assert "canceled" in cli("wait", job, exits=1)


def test_exit_codes():
    assert "invalid_data" in cli(*RUN, "line.py", exits=1)
    assert "limits.run_s" in cli(*RUN, "data", "--set", "limits.run_s=-1", exits=2)
    assert "has no files" in cli(*RUN, "empty", exits=2)
    assert "gradserve serve" in cli("jobs", "--url", f"127.0.0.1:{free_port()}", exits=3)


def test_a_terminal_shows_progress_and_ctrl_c_cancels(client, tmp_path):
    stuck = b"__import__('time').sleep(120 if x.item() == 3 else 0.2)"
    (tmp_path / "line.py").write_bytes(SOURCE.replace(b'print("forward ran")', stuck))
    ours, theirs = pty.openpty()
    command, environment = [*PROGRAM, *RUN, "data", "--tag", "stuck"], os.environ | {"TERM": "xterm"}
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # tests run in the background ignore it
    program = subprocess.Popen(command, stderr=theirs, env=environment, preexec_fn=heed_ctrl_c)
    with program, os.fdopen(ours, "rb", 0) as terminal:
        os.close(theirs)
        try:
            shown = b""
            while b"2/3 batches" not in shown:
                shown += terminal.read(4096)
        finally:
            program.send_signal(signal.SIGINT)
            program.wait()
    assert [record.status for record in client.jobs(tag="stuck")] == ["canceled"]


def test_run_and_wait_save_a_plot(tmp_path):
    record = json.loads(cli(*RUN, "data", "--plot", "flow.svg", "--json"))
    assert "Gradient flow" in (tmp_path / "flow.svg").read_text()
    cli("wait", record["id"], "--plot", "flow.png")
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")
    assert ".svg, .png or .pdf" in cli(*RUN, "data", "--plot", "flow.gif", exits=2)


def test_check_needs_no_loss_and_prints_its_findings(tmp_path):
    (tmp_path / "cut.py").write_text(
        "import torch\nclass Cut(torch.nn.Linear):\n    def forward(self, x):\n"
        "        return x * self.weight.detach() + self.bias\n"
    )
    model = ["--model", "cut.py:Cut", "--kwargs", '{"in_features": 1, "out_features": 1}']
    shown = cli("run", "check", *model, "--data", "data/a2.npz")
    assert all(it in shown for it in ("False", "cut.py:4: return x * self.weight.detach()", "Hint: "))
