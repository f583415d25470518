import hashlib
import os
import shutil
import socket
import time
import zipfile

import pytest
import torch

import gradserve
from tests.cluster import eventually, free_port
from tests.worker.faults import BATCH, Prints, assert_serves

GIB, HOUR = 2**30, 3600


def upload(cluster, content):
    return cluster.http.post("/v1/blobs", content=content)


def file_of(cluster, content):
    return cluster.blobs / "v1/default/blobs" / hashlib.sha256(content).hexdigest()


def job_naming(blob, **fields):
    return {"kind": "interp1d", "data": [{"blob": blob}], **fields}


def files_in(cluster):
    return {path for path in (cluster.blobs / "v1").rglob("*") if path.is_file()}


def let_pass(cluster, seconds):
    """For all that is stored so far."""
    for times in ("gs:ended", "gs:blob-uses:default"):
        for name in cluster.redis.zrange(times, 0, -1):
            cluster.redis.zincrby(times, -seconds, name)
    for job in cluster.redis.keys("gs:job:*"):
        cluster.redis.hincrbyfloat(job, "created_at", -seconds)
    for path in files_in(cluster):
        os.utime(path, (time.time() - seconds,) * 2)


def test_old_jobs_and_unused_blobs_are_swept_but_never_one_in_use(cluster):
    cluster.start_service()
    cluster.start_worker()
    named, asked_for = (upload(cluster, content).json()["blob"] for content in (b"named", b"asked for"))
    waiting = cluster.http.post("/v1/jobs", json=job_naming(named, device="cuda")).headers["Location"]
    upload(cluster, b"unused")
    with cluster.client() as client:
        ended = client.grad(Prints(), BATCH, loss="cross_entropy").id
    strays = [file_of(cluster, b"stray"), cluster.blobs / "v1/default/results/0123.1"]
    for stray in strays:
        stray.write_bytes(b"stray")
    let_pass(cluster, 2 * HOUR)
    assert cluster.http.head(f"/v1/blobs/{asked_for}").status_code == 200

    cluster.start_service(port=free_port(), keep_seconds=HOUR)  # which sweeps as it starts
    eventually(lambda: files_in(cluster) == {file_of(cluster, b"named"), file_of(cluster, b"asked for")})
    assert cluster.http.get(f"/v1/jobs/{ended}").status_code == 404
    assert cluster.http.get(waiting).json()["status"] == "queued"
    assert cluster.redis.hgetall("gs:blob-bytes") == {"default": "14"}

    cluster.start_service(port=free_port(), keep_seconds=2)
    cluster.http.post(f"{waiting}/cancel")
    eventually(lambda: not files_in(cluster))
    assert not [key for key in cluster.redis.scan_iter() if "blob" in key or "job" in key or "index" in key]
    with cluster.client() as client:  # what was swept can be sent again
        assert_serves(client)


def test_a_blob_that_is_being_swept_is_not_accepted_as_stored(cluster):
    cluster.start_service()
    digest = "sha256:" + hashlib.sha256(b"old").hexdigest()
    cluster.redis.zadd("gs:swept", {f"default {digest}": cluster.redis.time()[0] + 60})
    assert upload(cluster, b"old").status_code == 503
    cluster.redis.zadd("gs:swept", {f"default {digest}": cluster.redis.time()[0] - 60})
    assert upload(cluster, b"old").status_code == 201


def test_a_tenants_quota_holds_however_the_bytes_arrive(cluster):
    cluster.start_service(max_tenant_bytes=1000)
    assert upload(cluster, b"a" * 600).status_code == 201
    as_part = {"job": (None, '{"kind": "interp1d", "data": [{"part": "b"}]}'), "b": b"b" * 600}
    for reply in (
        upload(cluster, b"b" * 600),
        upload(cluster, iter([b"b" * 600])),
        cluster.http.post("/v1/jobs", files=as_part),
    ):
        assert (reply.status_code, reply.json()["code"]) == (507, "storage_full")
        assert "GRADSERVE_MAX_TENANT_BYTES" in reply.json()["detail"]
        assert not file_of(cluster, b"b" * 600).exists()
    assert upload(cluster, b"c" * 400).status_code == 201


def test_a_blob_past_the_limit_is_refused_before_it_is_sent(cluster):
    cluster.start_service()
    with socket.create_connection(("127.0.0.1", cluster.settings["port"]), timeout=30) as connection:
        connection.sendall(b"POST /v1/blobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (33 * GIB))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_archive_past_a_limit_is_refused_without_being_unpacked(cluster, tmp_path):
    cluster.start_service()
    cluster.start_worker(max_archive_files=3)
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("net.py", bytes(257 * 2**20))
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for name in "abcd":
            archive.writestr(f"{name}.py", "")
    with cluster.client() as client:
        for name, setting in (
            ("large.zip", "GRADSERVE_MAX_ARCHIVE_BYTES"),
            ("many.zip", "GRADSERVE_MAX_ARCHIVE_FILES"),
        ):
            with pytest.raises(gradserve.InvalidModel, match=setting):
                client.grad(
                    gradserve.Source(tmp_path / name, "Net"), BATCH, loss="sum", limits={"memory_mib": 50, "run_s": 20}
                )


def test_a_killed_services_half_upload_is_swept(cluster):
    service = cluster.start_service()
    with socket.create_connection(("127.0.0.1", cluster.settings["port"])) as connection:
        connection.sendall(b"POST /v1/blobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000\r\n\r\n")
        connection.sendall(bytes(3_000_000))
        eventually(cluster.drafts)
        cluster.kill(service)
    cluster.start_service(keep_seconds=2)
    eventually(lambda: not cluster.drafts())


def test_a_full_disk_loses_nothing_and_heals(cluster, tmp_path):
    free = shutil.disk_usage(tmp_path).free
    if free < 4 * GIB:
        pytest.skip("it needs 4 GiB of room")
    cluster.settings["min_free_bytes"] = free - GIB
    cluster.start_service()
    cluster.start_worker()
    with cluster.client() as client:
        model = Prints()
        before = client.grad(model, BATCH, loss="cross_entropy")
        ballast = tmp_path / "ballast"
        try:
            with ballast.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, 2 * GIB)
            with pytest.raises(gradserve.RequestError, match="GRADSERVE_MIN_FREE_BYTES") as refused:
                client.upload(torch.ones(3))
            assert (refused.value.code, refused.value.status) == ("storage_full", 507)
            with pytest.raises(gradserve.StorageFull) as failed:  # its files are there already
                client.grad(model, BATCH, loss="cross_entropy")
            assert failed.value.retryable
            assert failed.value.hint
            torch.testing.assert_close(client.job(before.id).result().grad, before.grad)
            client.job(failed.value.job_id).delete()
            assert cluster.drafts() == []
        finally:
            ballast.unlink()
        assert_serves(client)


def test_blob_storage_that_fails_is_our_fault_and_is_tried_three_times(cluster):
    cluster.start_service()
    blob = upload(cluster, b"anything").json()["blob"]
    path = cluster.http.post("/v1/jobs", json=job_naming(blob)).headers["Location"]
    file_of(cluster, b"anything").unlink()
    file_of(cluster, b"anything").mkdir()
    cluster.start_worker()
    record = cluster.http.get(path, headers={"Prefer": "wait=60"}).json()
    assert (record["attempts"], record["error"]["code"], record["error"]["retryable"]) == (3, "internal", True)
    assert "blob storage" in record["error"]["message"]
