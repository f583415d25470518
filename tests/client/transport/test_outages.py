from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradserve
from tests.cluster import free_port


def test_an_absent_service_is_unreachable():
    url = f"http://127.0.0.1:{free_port()}"
    with gradserve.Client(url, retry_for=0.1) as client, pytest.raises(gradserve.Unreachable, match=url):
        client.jobs()


def test_a_job_outlasts_a_timeout_and_its_client_a_restart(cluster):
    service = cluster.start_service()
    with cluster.client() as client, ThreadPoolExecutor() as threads:
        job = client.submit("grad", torch.nn.Linear(1, 1), torch.ones(1, 1), loss="sum")
        with pytest.raises(TimeoutError):
            job.result(timeout=0.05)
        cluster.kill(service)
        status = threads.submit(lambda: job.status)
        cluster.start_service()
        assert (status.result(), job.cancel()) == ("queued", True)
        with pytest.raises(gradserve.Canceled):
            job.result()


@pytest.mark.parametrize("size", [100, 400_001, 400_000])
def test_a_file_that_changed_before_it_was_needed_again_is_refused(cluster, tmp_path, size):
    cluster.start_service()
    path = tmp_path / "batch.npz"
    path.write_bytes(bytes(400_000))
    with cluster.client() as client:
        uploaded = client.upload(path)
        cluster.redis.flushall()
        path.write_bytes(b"x" * size)
        with pytest.raises(gradserve.RequestError, match=r"batch\.npz changed"):
            client.submit("grad", torch.nn.Linear(1, 1), uploaded, loss="sum")
