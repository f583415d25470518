"""Blobs that their owner is done with go early, and a training run does not pile them up."""

from tests.service.line_job import send

DAY = 24 * 3600


def ages(cluster, tenant):
    now = cluster.redis.time()[0]
    return {blob: now - used for blob, used in cluster.redis.zrange(f"gs:blob-uses:{tenant}", 0, -1, withscores=True)}


def test_only_the_callers_blobs_that_no_waiting_job_names_expire(idle):
    send(idle.http).raise_for_status()
    done, used_again = (idle.http.post("/v1/blobs", content=it).json()["blob"] for it in (b"done", b"again"))
    idle.http.post("/v1/blobs", content=b"done", headers={"Authorization": "Bearer b-key"})
    reply = idle.http.post("/v1/blobs/expire", params={"blob": [*ages(idle, "ann"), "sha256:" + "0" * 64]})
    assert reply.status_code == 204
    idle.http.head(f"/v1/blobs/{used_again}")
    old = {blob: age for blob, age in ages(idle, "ann").items() if age > DAY}
    assert list(old) == [done]
    assert 7 * DAY - 610 < old[done] < 7 * DAY - 500
    assert ages(idle, "bob")[done] < DAY
