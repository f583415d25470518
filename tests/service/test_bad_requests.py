import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.service.line_job import BATCH, SOURCE, digest, job, refusal, send

FORM = {"Content-Type": "multipart/form-data; boundary=b"}


def form(*parts):
    start = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    return b"".join(start % name + content + b"\r\n" for name, content in parts) + b"--b--\r\n"


JOB_PART, CODE_PART = (b"job", json.dumps(job()).encode()), (b"code", SOURCE)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kind": "gradient"}, "kind: must be one of attribution, check"),
        ({"kind": "hvp"}, "vector is required"),
        ({"loss": None}, "loss has no default"),
        ({"loss": "hinge"}, "loss: Input should be 'cross_entropy'"),
        ({"loss": {"name": "f"}}, "loss.source is required"),
        ({"loss_args": {"ignore_index": 0}}, "loss_args.ignore_index does not apply to mse"),
        ({"seeed": 1}, "seeed: there is no such field in a grad job (perhaps seed)"),
        ({"seed": "1"}, "seed: Input should be a valid integer"),
        ({"data": []}, "data: "),
        ({"data": [BATCH, {"blob": "abc"}]}, "data[1].blob: "),
        ({"data": [{}]}, "data[0]: give exactly one of"),
        ({"data": [{"part": "absent"}]}, "'absent'"),
        ({"model": {"format": "onnx"}}, "model.format: must be one of"),
        ({"limits": {"run_s": float("nan")}}, "limits.run_s: "),
    ],
)
def test_a_wrong_field_is_named(idle, fields, words):
    assert words in refusal(send(idle.http, **fields), 422, "invalid_request")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b'{"kind": "\\ud800"}', b"1" * 9000])
def test_what_is_not_a_json_object_is_refused(idle, body):
    refusal(idle.http.post("/v1/jobs", content=body), 422, "invalid_request")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (form(CODE_PART), "job: "),
        (form(JOB_PART, CODE_PART, CODE_PART), "Two parts are named 'code'"),
        (form(JOB_PART, CODE_PART, (b"spare", b"x")), "does not use the part 'spare'"),
        (form(JOB_PART, CODE_PART)[:-20], "closing boundary"),
        (b"no boundary here", "malformed"),
    ],
    ids=["no job", "twice", "unused", "cut short", "no form"],
)
def test_a_wrong_form_is_explained(idle, body, words):
    assert words in refusal(idle.http.post("/v1/jobs", content=body, headers=FORM), 422, "invalid_request")


@pytest.mark.parametrize(
    "query", ["?limit=0", "?status=done", "?cursor=x", "?stauts=failed", "/j/result?format=xml", "/j/result?fmt=json"]
)
def test_a_wrong_query_is_named(idle, query):
    name = query.partition("?")[2].partition("=")[0]
    assert refusal(idle.http.get(f"/v1/jobs{query}"), 422, "invalid_request").startswith(f"{name}: ")


def test_wrong_routes_and_methods(idle):
    refusal(idle.http.get("/v2/jobs"), 404, "not_found")
    refusal(idle.http.get("/v1/jobs/%00%ff"), 404, "not_found")
    refusal(idle.http.put("/v1/jobs"), 405, "method_not_allowed")


def test_each_limit_is_named(idle):
    def too_large(reply):
        return refusal(reply, 413, "too_large")

    http, big = idle.http, bytes(3_000_001)
    assert "MAX_BATCHES" in too_large(send(http, data=[BATCH] * 6))
    assert "MAX_JOB_BYTES" in too_large(http.post("/v1/jobs", content=b" " * 100_001))
    assert "MAX_JOB_DEPTH" in too_large(http.post("/v1/jobs", content=b"[" * 65 + b"]" * 65))
    assert "MAX_BLOB_BYTES" in too_large(http.post("/v1/blobs", content=big))
    assert "MAX_BLOB_BYTES" in too_large(http.post("/v1/blobs", content=iter([big])))
    assert "MAX_BLOB_BYTES" in too_large(http.post("/v1/jobs", content=form((b"code", big)), headers=FORM))
    assert idle.drafts() == []
    assert [send(http, tags=["[" * 100]).status_code for _ in range(8)] == [202] * 8
    full = send(http)
    assert "MAX_QUEUED_JOBS" in refusal(full, 429, "queue_full")
    assert full.headers["Retry-After"] == "5"


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


def assert_accepted_or_refused(idle, reply):
    if reply.status_code != 202:
        assert reply.status_code in (409, 413, 422), reply.text
        assert reply.json()["detail"]
    idle.redis.flushall()


WORDS = st.sampled_from(["blob", "part", "inline", "shards", "name", "format", "kind", "grad", "source"]) | st.text()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(WORDS, values, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200)
@given(data=st.data())
def test_no_change_to_a_job_breaks_the_service(idle, data):
    vector = {"shards": [{"blob": digest(SOURCE)}]}
    request = json.loads(json.dumps(job(kind="hvp", vector=vector, tags=["t"], limits={"run_s": 1}, params=["*"])))
    choices = list(places(request))
    node, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    node[data.draw(st.just(key) | WORDS) if isinstance(node, dict) else key] = data.draw(VALUES)
    body = form((b"job", json.dumps(request).encode()), CODE_PART)
    assert_accepted_or_refused(idle, idle.http.post("/v1/jobs", content=body, headers=FORM))


@settings(max_examples=200)
@given(start=st.integers(0, 550), length=st.integers(0, 30), patch=st.binary(max_size=6) | st.just(b"\r\n--b"))
def test_no_change_to_a_form_breaks_the_service(idle, start, length, patch):
    body = bytearray(form(JOB_PART, CODE_PART))
    body[start : start + length] = patch
    assert_accepted_or_refused(idle, idle.http.post("/v1/jobs", content=bytes(body), headers=FORM))
