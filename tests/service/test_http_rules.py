"""Methods as in RFC 9110, and preferences as in RFC 7240."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request

from gradserve_common.settings import Settings
from gradserve_service.waiting import preferences
from tests.service.line_job import refusal, send


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/openapi.json", "/v1/workers", "/docs", "/static/style.css"])
@pytest.mark.parametrize("key", ["", "Bearer a-key"])
def test_head_answers_as_get_does(idle, path, key):
    head, got = (idle.http.request(method, path, headers={"Authorization": key}) for method in ("HEAD", "GET"))
    del head.headers["date"], got.headers["date"]
    assert (head.status_code, head.headers, head.content) == (got.status_code, got.headers, b"")


def test_head_does_not_follow_a_stream_and_leaves_the_connection_usable(idle):
    path, logged = send(idle.http).headers["Location"], idle.log.read_text()
    head = idle.http.head(f"{path}/events")
    assert (head.status_code, head.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
    assert idle.http.get(path, timeout=10).extensions["network_stream"] is head.extensions["network_stream"]
    assert "Traceback" not in idle.log.read_text().removeprefix(logged)


def test_allow_lists_every_method_of_the_path(idle):
    for path, route in idle.http.get("/openapi.json").json()["paths"].items():
        reply = idle.http.patch(path.format(id="0", digest="sha256:" + "0" * 64))
        refusal(reply, 405, "method_not_allowed")
        expected = {method.upper() for method in route} | ({"HEAD"} if "get" in route else set())
        assert set(reply.headers["allow"].split(", ")) == expected
    assert idle.http.patch("/v1/jobs/0").headers["allow"] == "DELETE, GET, HEAD"
    assert idle.http.head("/v1/jobs/0/cancel").headers["allow"] == "POST"


def test_a_bad_wait_is_ignored_and_answers_vary_by_preference_even_without_one(idle):
    sent = send(idle.http, {"Prefer": "wait=soon"})
    assert sent.status_code == 202
    assert sent.headers["vary"] == idle.http.get(sent.headers["Location"]).headers["vary"] == "Prefer"


def understood(*lines):
    state = {"context": SimpleNamespace(settings=Settings(max_wait_seconds=600)), "tenant": "ann"}
    headers = [(b"prefer", line.encode("latin-1")) for line in lines]
    wishes = preferences(Request({"type": "http", "headers": headers, "state": state}))
    return wishes.wait, wishes.result


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["wait=1, wait=2"], (1, False)),
        (["wait=1", "result, wait=2"], (1, True)),
        (["wait=-1, wait=2, result"], (0, True)),
        (['WAIT =\t"2.5"; a=b,,Result'], (2.5, True)),
        (['note="a, wait=9, \\", result, b", wait=3'], (3, False)),
        (["other; wait=9; result"], (0, False)),
        (["wait=" + "9" * 400], (600, False)),
        (["wait", "wait=nan"], (0, False)),
    ],
)
def test_preferences(lines, expected):
    assert understood(*lines) == expected


@given(st.lists(st.sampled_from([*'",;=\\ 1.é', "wait", "result"])).map("".join))
def test_nothing_after_a_preference_changes_it(rest):
    assert understood(f"wait=7, result,{rest}") == (7, True)
