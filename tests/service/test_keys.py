"""Keys, from the command that makes them to the services that check them."""

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from typer.testing import CliRunner

from gradserve.cli import app
from gradserve.errors import RequestError, Unreachable
from tests.cluster import eventually, free_port
from tests.service.line_job import refusal, send


@pytest.fixture
def keys(cluster):
    """Runs `gradserve keys` on the cluster's Redis, and gives its standard output."""

    def run(*arguments):
        command = ["keys", *arguments, "--data-dir", str(cluster.blobs.parent)]
        variables = {"GRADSERVE_REDIS_URL": cluster.settings["redis_url"]}
        return CliRunner().invoke(app, command, env=variables, catch_exceptions=False).stdout.removesuffix("\n")

    return run


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def status(http, key):
    return http.get("/v1/jobs", headers=bearer(key)).status_code


def listed(keys):
    return sorted((key["tenant"], key["source"], bool(key["revoked_at"])) for key in json.loads(keys("list", "--json")))


def test_keys_hold_on_every_service_as_soon_as_the_command_returns(cluster, keys):
    cluster.start_service(log_level="debug")
    with httpx.Client(base_url=f"http://127.0.0.1:{free_port()}", timeout=60, trust_env=False) as other:
        cluster.start_service(port=other.base_url.port)
        both = cluster.http, other
        early = send(cluster.http).headers["Location"]

        ann = keys("create", "ann")
        assert [(status(http, ann), http.get("/v1/jobs").status_code) for http in both] == [(200, 401)] * 2
        assert other.get(early, headers=bearer(ann)).status_code == 404
        default = json.loads(keys("create", "default", "--json"))
        assert other.get(early, headers=bearer(default["key"])).status_code == 200
        assert status(other, default["id"]) == status(other, ann[:-1]) == 401

        assert default["id"] in keys("revoke", default["id"])
        assert [(status(http, default["key"]), status(http, ann)) for http in both] == [(401, 200)] * 2
        keys("revoke", ann)
        assert [(status(http, ann), http.get("/v1/jobs").status_code) for http in both] == [(401, 401)] * 2

    assert listed(keys) == [("ann", "created", True), ("default", "created", True)]
    stored = "".join(path.read_text("latin-1") for path in (cluster.blobs.parent / "redis").rglob("*.aof"))
    assert hashlib.sha256(ann.encode()).hexdigest() in stored
    assert ann not in stored + cluster.log.read_text() + keys("list") + keys("list", "--json")


def test_revoking_ends_the_keys_open_waits_and_streams_and_no_others(cluster, keys):
    cluster.start_service(api_keys="ann:old,ann:new")
    http = cluster.http
    path = send(http, bearer("old")).headers["Location"]
    with ThreadPoolExecutor() as pool, http.stream("GET", f"{path}/events", headers=bearer("old")) as stream:
        old, new = (pool.submit(send, http, bearer(key) | {"Prefer": "wait=50"}) for key in ("old", "new"))
        eventually(lambda: cluster.redis.zcard("gs:index:ann:all") == 3)
        keys("revoke", "old")
        assert "revoked" in refusal(old.result(), 401, "unauthorized")
        for job in http.get("/v1/jobs", headers=bearer("new")).json()["items"]:
            assert http.post(f"/v1/jobs/{job['id']}/cancel", headers=bearer("new")).json()["status"] == "canceled"
        assert new.result().json()["status"] == "canceled"
        events = stream.read().decode()
    assert '"queued"' in events
    assert "canceled" not in events
    assert "Traceback" not in cluster.log.read_text()


def test_seeds_follow_the_settings_but_stay_revoked(cluster, keys, tmp_path):
    (tmp_path / "seeds").write_text("cat:c-key\ndan:d-key\n")
    service = cluster.start_service(api_keys="ann:a-key,bob:b-key", api_keys_file=tmp_path / "seeds")
    eventually(lambda: len(listed(keys)) == 4)
    keys("revoke", "a-key")
    assert [status(cluster.http, f"{it}-key") for it in "abcd"] == [401, 200, 200, 200]
    cluster.kill(service)

    service = cluster.start_service(api_keys="ann:a-key,cat:c-key,eve:d-key")
    assert [status(cluster.http, f"{it}-key") for it in "abcd"] == [401, 401, 200, 200]
    eventually(lambda: listed(keys) == [("ann", "seed", True), ("cat", "seed", False), ("eve", "seed", False)])

    cluster.redis.flushall()
    assert (status(cluster.http, "c-key"), status(cluster.http, "")) == (200, 401)
    eventually(lambda: len(listed(keys)) == 3)


def test_beyond_loopback_the_service_needs_a_key_and_never_opens(cluster, keys):
    command = [sys.executable, "-m", "gradserve", "api", "--host", "0.0.0.0"]
    refused = subprocess.run(command, env=cluster.environment(), capture_output=True, text=True, timeout=60)
    assert (refused.returncode, "gradserve keys create" in refused.stderr) == (78, True)

    key = keys("create", "ann")
    cluster.start_service(host="0.0.0.0")
    assert status(cluster.http, key) == 200

    cluster.kill(cluster.redis_process)
    eventually(lambda: status(cluster.http, "wrong") == 503)  # once it no longer trusts what it last read
    refusal(cluster.http.get("/v1/nothing", headers=bearer(key)), 503, "unavailable")
    assert cluster.http.get("/healthz").status_code == 200
    with pytest.raises(Unreachable, match="Redis"):
        keys("revoke", key)

    cluster.start_redis()
    eventually(lambda: status(cluster.http, key) == 200)
    cluster.redis.flushall()
    eventually(lambda: status(cluster.http, key) == 401)
    assert status(cluster.http, "") == 401


def test_the_metrics_key_opens_only_the_metrics(cluster):
    cluster.start_service(api_keys="ann:a-key,bob:b-key", metrics_key="m-key")
    for key in ("a-key", "b-key"):
        send(cluster.http, bearer(key))
    pages = {key: cluster.http.get("/metrics", headers=bearer(key)) for key in ("m-key", "a-key", "m-ke", "")}
    seen = {key: (page.status_code, '"ann"' in page.text, '"bob"' in page.text) for key, page in pages.items()}
    refused = (401, False, False)
    assert seen == {"m-key": (200, True, True), "a-key": (200, True, False), "m-ke": refused, "": refused}
    assert status(cluster.http, "m-key") == 401


def test_what_cannot_be_done_is_refused_and_not_quoted(keys):
    for name in ("", "a:b", "a/b", "..", "a b", "é", "a\n", "_a", "a" * 65):
        with pytest.raises(RequestError, match="TENANT"):
            keys("create", name)
    with pytest.raises(RequestError, match="only in case"):
        keys("create", "Default")
    with pytest.raises(RequestError, match="no such key") as caught:
        keys("revoke", "a-secret")
    assert "a-secret" not in str(caught.value)
    assert listed(keys) == []
