import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
import torch

import gradserve
from gradserve.admin import CannotStart
from tests.cluster import eventually, is_running


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def test_a_data_folder_serves_one_service_at_a_time_and_keeps_its_jobs(tmp_path):
    folder = tmp_path / ('odd "é" #%20 ' + "x" * 120)
    model, x = torch.nn.Linear(1, 1), torch.tensor([[3.0]])
    with gradserve.local(data_dir=folder, device="cpu") as client:
        data = client.upload(x)
        first = client.grad(model, data, loss="sum")
        with pytest.raises(CannotStart, match="Another gradserve is using"):
            gradserve.local(data_dir=folder)
        shutil.rmtree(folder / "blobs/v1/default/blobs")  # the SDK sends every lost file again
        assert client.grad(model, data, loss="sum").grad["weight"].item() == 3
        processes = family(client.pid)
    assert not any(map(is_running, processes))
    with pytest.raises(gradserve.Unreachable, match="This client was closed"):
        client.jobs()

    command = [sys.executable, "-m", "gradserve", "serve", "--port", "0", "--device", "cpu", "--data-dir", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serve:
        try:
            with gradserve.Client(serve.stdout.readline().split()[-1]) as client:
                assert client.job(first.id).result().grad["weight"].item() == 3
            processes = family(serve.pid)
        finally:
            serve.terminate()
    assert serve.returncode == 0
    assert not any(map(is_running, processes))


def test_local_uses_a_given_redis_and_dies_with_its_program(cluster):
    script = "import gradserve; client = gradserve.local(device='cpu'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=cluster.environment(), **pipes) as program:
        try:
            program.stdout.readline()
            processes = family(program.pid)
            assert cluster.redis.hlen("gs:workers") == 1
        finally:
            program.kill()
    eventually(lambda: not any(map(is_running, processes)))


def test_what_stops_a_start_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CannotStart, match="another --host or --port"):
        gradserve.local(port=taken.getsockname()[1])
    (tmp_path / "file").touch()
    with pytest.raises(CannotStart, match="another --data-dir"):
        gradserve.local(data_dir=tmp_path / "file")


def test_a_redis_of_the_users_that_is_away_is_named(tmp_path):
    variables = {"GRADSERVE_REDIS_URL": f"unix://{tmp_path}/none", "GRADSERVE_THREADS": "1"}
    command = [sys.executable, "-m", "gradserve", "serve", "--port", "0", "--data-dir", tmp_path]
    served = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=150, check=False
    )
    assert served.returncode
    assert "did not become ready. Nothing answers at GRADSERVE_REDIS_URL" in " ".join(served.stderr.split())
