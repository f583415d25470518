import pytest

from gradserve_common.listening import listen
from gradserve_common.settings import Misconfigured, Settings, load_settings
from tests.service.line_job import BOB, SOURCE, digest, job, refusal, send


@pytest.mark.parametrize("host", ["example.test", "localhost.example.test", "127.0.0.1.example.test:80", ""])
def test_without_keys_other_hosts_are_forbidden(http, host):
    refusal(http.get("/v1/jobs", headers={"Host": host}), 403, "forbidden")


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:1"])
def test_without_keys_loopback_is_served(http, host):
    assert http.get("/v1/jobs", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://example.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_without_keys_other_sites_change_nothing(http, headers):
    refusal(send(http, headers), 403, "forbidden")
    refusal(http.delete("/v1/jobs/j", headers=headers), 403, "forbidden")
    assert not any(name.startswith("access-control") for name in http.get("/v1/jobs", headers=headers).headers)


def test_the_services_own_pages_may_post(http, client):
    headers = {"Origin": client.url, "Sec-Fetch-Site": "same-origin"}
    assert http.post("/v1/blobs", content=b"x", headers=headers).status_code == 201


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Basic a-key"])
def test_a_key_is_needed_but_for_health(idle, authorization):
    headers = {"Authorization": authorization}
    reply = idle.http.get("/v1/jobs", headers=headers)
    refusal(reply, 401, "unauthorized")
    assert reply.headers["WWW-Authenticate"] == "Bearer"
    assert idle.http.get("/healthz", headers=headers).status_code == 200


def test_a_tenant_sees_only_its_own(idle):
    http, once = idle.http, {"Idempotency-Key": "k"}
    path = send(http, once).headers["Location"]
    for method, rest in [("GET", ""), ("DELETE", ""), ("POST", "/cancel")]:
        refusal(http.request(method, path + rest, headers=BOB), 404, "not_found")
    for rest in ("/result", "/logs", "/events"):
        refusal(http.get(path + rest, headers=BOB), 404, "not_found")
    assert http.get("/v1/jobs", headers=BOB).json()["items"] == []
    assert http.head(f"/v1/blobs/{digest(SOURCE)}", headers=BOB).status_code == 404
    refusal(http.post("/v1/jobs", json=job({"blob": digest(SOURCE)}), headers=BOB), 409, "blob_missing")
    assert send(http, once | BOB).headers["Location"] != path


def test_anothers_job_or_blob_is_answered_exactly_as_one_that_never_was(idle):
    def answers(job_id):
        path, blob = f"/v1/jobs/{job_id}", digest(SOURCE)
        calls = [("GET", path + rest) for rest in ("", "/result", "/result?format=json", "/logs", "/events")]
        calls += [("DELETE", path), ("POST", f"{path}/cancel"), ("HEAD", f"/v1/blobs/{blob}")]
        calls += [
            ("GET", f"/v1/jobs?{query}") for query in ("tag=t", "kind=grad", "status=queued", "cursor=" + "9" * 15)
        ]
        replies = [idle.http.request(*call, headers=BOB | {"Prefer": "wait=30"}) for call in calls]
        replies.append(idle.http.post("/v1/jobs", json=job({"blob": blob}), headers=BOB | {"Idempotency-Key": "k"}))
        return [(it.status_code, it.text.replace(job_id, "ID"), it.headers["content-length"]) for it in replies]

    before = answers("0" * 20)
    sent = send(idle.http, {"Idempotency-Key": "k"}, tags=["t"])
    assert answers(sent.json()["id"]) == before
    assert idle.http.get(sent.headers["Location"]).json()["status"] == "queued"


def test_a_full_queue_is_its_tenants_alone_and_frees_as_jobs_leave(idle):
    paths = [send(idle.http).headers["Location"] for _ in range(8)]
    refusal(send(idle.http), 429, "queue_full")
    assert send(idle.http, BOB).status_code == 202
    idle.http.post(f"{paths[0]}/cancel")
    assert send(idle.http).status_code == 202


def test_without_keys_only_loopback_is_listened_on():
    with pytest.raises(Misconfigured, match="GRADSERVE_API_KEYS"):
        listen(Settings(host="0.0.0.0", port=0), has_stored_keys=lambda: False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEYS", "secret"),
        ("API_KEYS", "a:secret,b:secret"),
        ("REDIS_URL", "localhost"),
        ("REDIS_URL", "redis://:secret/more@localhost"),
        ("BLOB_URL", "file://data/blobs"),
        ("PORT", "http"),
    ],
)
def test_a_wrong_setting_is_named_and_not_quoted(monkeypatch, name, value):
    monkeypatch.setenv(f"GRADSERVE_{name}", value)
    with pytest.raises(Misconfigured, match=f"GRADSERVE_{name}: ") as caught:
        load_settings()
    assert "secret" not in str(caught.value)
