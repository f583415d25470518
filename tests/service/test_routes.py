import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from gradserve_common.protocol.faults import parse_request
from gradserve_service.result_json import to_json
from tests.cluster import eventually
from tests.service.line_job import SOURCE, digest, job, refusal, send

WAIT = {"Prefer": "wait=60"}


def test_a_job_from_request_to_deletion(http):
    reply = send(http, WAIT)
    record, path = reply.json(), reply.headers["Location"]
    assert (reply.status_code, record["status"], record["attempts"]) == (200, "succeeded", 1)
    assert (record["values"]["loss"], record["tensors"]) == (25, {"grad/w": {"shape": [1], "dtype": "float32"}})
    assert record["created_at"] <= record["started_at"] <= record["ended_at"]
    assert http.get(path).json() == record == http.post(f"{path}/cancel").json()
    assert safetensors.torch.load(http.get(f"{path}/result").content)["grad/w"].tolist() == [30]
    assert http.get(f"{path}/result?format=json").json() == {"grad/w": [30]}
    assert http.get(f"{path}/logs").text == "forward ran\n"
    assert http.delete(path).status_code == 204
    refusal(http.get(path), 404, "not_found")


def test_a_failed_job_is_an_answer_without_a_result(http):
    reply = send(http, WAIT, params=["absent"])
    assert (reply.status_code, reply.json()["status"]) == (200, "failed")
    assert "failed" in refusal(http.get(reply.headers["Location"] + "/result"), 409, "conflict")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_names_an_uploaded_blob(http, encoding):
    body = json.dumps(job({"blob": http.post("/v1/blobs", content=SOURCE).json()["blob"]})).encode(encoding)
    accepted = http.post("/v1/jobs", content=body)
    assert accepted.status_code == 202
    assert http.get(accepted.headers["Location"], headers=WAIT).json()["values"]["loss"] == 25


@pytest.mark.parametrize("filename", [None, "job.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_saved_on_windows_reads_the_same_in_a_part(http, encoding, filename):
    text = json.dumps(job(tags=["größe"]), indent=4, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    files = {"job": (filename, text.encode(encoding)), "code": ("line.py", SOURCE)}
    record = http.post("/v1/jobs", files=files, headers=WAIT).json()
    assert (record["values"]["loss"], record["tags"]) == (25, ["größe"])


@pytest.mark.parametrize(("key", "value"), [("loss", '"l1"'), ("target", "[[2.0]]")])
def test_a_repeated_key_is_refused(http, key, value):
    text = json.dumps(job({"blob": digest(SOURCE)})).replace(f'"{key}":', f'"{key}": {value}, "{key}":')
    assert f"{key}: it is given more than once" in refusal(http.post("/v1/jobs", content=text), 422, "invalid_request")


def test_curl(client, http, tmp_path):
    (tmp_path / "line.py").write_bytes(SOURCE)
    safetensors.torch.save_file({"w": torch.tensor([0.5])}, tmp_path / "v")
    request = json.dumps(job(kind="hvp", vector={"part": "v"}))
    command = ["curl", "-sS", "--noproxy", "*", f"{client.url}/v1/jobs", "-H", "Prefer: wait=60"]
    parts = ["-F", "code=@line.py", "-F", "v=@v", "-F", f"job={request}"]
    record = json.loads(subprocess.check_output(command + parts, cwd=tmp_path))
    assert http.get(f"/v1/jobs/{record['id']}/result?format=json").json() == {"hvp/w": [9]}


def test_an_infinite_argument_reaches_the_worker_as_it_was_sent():
    request = job({"blob": digest(SOURCE)})
    request["model"]["kwargs"] = {"clip": float("inf")}
    stored = parse_request(json.dumps(request)).model_dump_json()
    assert parse_request(stored).model.kwargs == {"clip": float("inf")}


def test_json_results_carry_every_kind_of_number():
    tensors = {
        "half": torch.tensor([1.5], dtype=torch.bfloat16),
        "mask": torch.tensor([0, -torch.inf]),
        "complex": torch.tensor([1 + 2j]),
        "count": torch.tensor(3),
        "empty": torch.zeros(2, 0),
    }
    expected = {"half": [1.5], "mask": [0, "-inf"], "complex": [[1, 2]], "count": 3, "empty": [[], []]}
    assert json.loads(to_json(safetensors.torch.save(tensors))) == expected


def test_health_workers_and_openapi(http, idle):
    assert http.get("/readyz").json() == {"status": "ready"}
    assert [slot["device"] for slot in http.get("/v1/workers").json()["items"]] == ["cpu"]
    assert "HvpRequest" in http.get("/openapi.json").json()["components"]["schemas"]
    assert http.get("/docs").status_code == 200
    assert "No worker" in refusal(idle.http.get("/readyz"), 503, "unavailable")


def test_a_wait_that_runs_out_says_why_the_job_waits(idle):
    reply = send(idle.http, {"Prefer": "respond-async, wait=0.05"}, device="cuda")
    assert (reply.status_code, reply.json()["status"]) == (202, "queued")
    assert "No live worker has a cuda device" in reply.json()["warnings"][0]


def test_one_key_is_one_job(idle):
    once = {"Idempotency-Key": "k"}
    with ThreadPoolExecutor(8) as threads:
        (only,) = set(threads.map(lambda _: send(idle.http, once).json()["id"], range(16)))
    assert only in refusal(send(idle.http, once, seed=1), 422, "invalid_request")
    assert [record["id"] for record in idle.http.get("/v1/jobs").json()["items"]] == [only]


def test_listing_filters_and_pages(idle):
    ids = [send(idle.http, tags=["même", f"r{n % 2}"]).json()["id"] for n in range(5)]
    idle.http.post(f"/v1/jobs/{ids[2]}/cancel")

    def pages(**query):
        page = idle.http.get("/v1/jobs", params=query).json()
        rest = pages(**query | {"cursor": page["next_cursor"]}) if page["next_cursor"] else []
        return [[ids.index(record["id"]) for record in page["items"]], *rest]

    assert pages(limit=2, tag="même") == [[4, 3], [2, 1], [0]]
    assert pages(limit=1, tag="r0", status="queued", kind="grad") == [[4], [0]]
    assert pages(status="canceled") == [[2]]
    assert pages(kind="hvp") == [[]]


def test_no_key_outlives_a_deleted_job(idle):
    path = send(idle.http, {"Idempotency-Key": "k"}, tags=["a", "a", "\0é"]).headers["Location"]
    refusal(idle.http.delete(path), 409, "conflict")
    assert idle.http.post(f"{path}/cancel").json()["status"] == "canceled"
    assert idle.http.delete(path).status_code == 204
    left = {key for key in idle.redis.scan_iter() if not key.startswith(("gs:tickets", "gs:metrics", "gs:keys"))}
    assert left == {"gs:blob-bytes", "gs:blob-sizes:ann", "gs:blob-uses:ann", "gs:seconds:cpu"}


def test_events_follow_the_record_to_its_end(idle):
    path = send(idle.http).headers["Location"]
    with idle.http.stream("GET", f"{path}/events") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        statuses = (json.loads(line[6:])["status"] for line in reply.iter_lines() if line.startswith("data: "))
        assert next(statuses) == "queued"
        idle.http.post(f"{path}/cancel")
        assert list(statuses) == ["canceled"]


def test_a_streamed_blob_is_there_only_while_it_is_whole(idle):
    content = bytes(range(256)) * 10_000
    path, stored = f"/v1/blobs/{digest(content)}", idle.blobs / "v1/ann/blobs" / digest(content)[7:]
    for _ in range(2):
        assert idle.http.head(path).status_code == 404
        reply = idle.http.post("/v1/blobs", content=iter([content[:1_500_000], content[1_500_000:]]))
        assert reply.json() == {"blob": digest(content), "size": len(content)}
        assert idle.http.head(path).headers["Content-Length"] == str(len(content))
        assert stored.read_bytes() == content
        stored.write_bytes(content[:100])
    assert "raw body" in refusal(idle.http.post("/v1/blobs", files={"f": b"x"}), 422, "invalid_request")


def test_without_redis_the_service_is_unavailable_and_then_recovers(cluster):
    cluster.start_service()
    path = send(cluster.http).headers["Location"]
    cluster.kill(cluster.redis_process)
    for reply in (send(cluster.http), cluster.http.get(path), cluster.http.get("/readyz")):
        assert "Redis" in refusal(reply, 503, "unavailable")
    assert cluster.http.get("/healthz").status_code == 200
    cluster.start_redis()
    assert eventually(lambda: cluster.http.get(path).json().get("status") == "queued")


def test_a_complex128_result_opens_in_the_library_in_json_and_in_the_sdk(client, http):
    model, batch = torch.nn.Linear(2, 1, bias=False, dtype=torch.complex128), torch.randn(3, 2, dtype=torch.complex128)
    job = client.submit("forward", model, batch)
    torch.testing.assert_close(job.result().output, model(batch))
    pairs, path = torch.view_as_real(model(batch)), f"/v1/jobs/{job.id}/result"
    torch.testing.assert_close(safetensors.torch.load(http.get(path).content)["output"], pairs)
    torch.testing.assert_close(torch.tensor(http.get(f"{path}?format=json").json()["output"], dtype=pairs.dtype), pairs)
    assert job.record.tensors["output"].model_dump() == {"shape": [3, 1], "dtype": "complex128"}
