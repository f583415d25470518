import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradserve_common.protocol.registry import KINDS
from gradserve_service.dashboard.wording import brief, duration, size
from tests.dashboard.visitor import HOSTILE, Page, ended_job
from tests.service.line_job import BOB, refusal, send


def fault(text):
    where = {"file": text, "line": 7, "function": text, "code": text}
    texts = {"message": text, "hint": text, "traceback": text}
    return {"code": "model_error", "where": where, "details": {text: text}, **texts}


def test_with_nothing_yet_the_page_says_how_to_start(site):
    text = Page(site.http.get("/")).text
    assert f'gradserve.Client("{site.url}")' in text
    assert "Start one with gradserve worker" in text


def test_jobs_are_filtered_and_paged_and_the_queue_is_counted(site):
    tag = "a&b #1"
    ids = [send(site.http, device="cpu", tags=[tag] if n else []).json()["id"] for n in range(28)][::-1]
    site.http.post(f"/v1/jobs/{ids[3]}/cancel")
    first = Page(site.http.get("/", params={"tag": tag, "status": "", "kind": ""}))
    older = next(it["href"] for _, it in first.elements if it.get("rel") == "next")
    assert first.jobs + Page(site.http.get(older)).jobs == ids[:-1]
    assert "cpu027" in first.text  # none running, 27 queued
    assert Page(site.http.get("/?status=canceled&kind=grad")).jobs == [ids[3]]
    assert "No job matches" in Page(site.http.get("/?kind=hvp")).text
    others = Page(site.http.get("/", headers=BOB))
    assert (others.jobs, "cpu00" in others.text) == ([], True)
    assert "There is no job" in Page(site.http.get(f"/jobs/{ids[0]}", headers=BOB), 404).text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs/0123", 404, "There is no job '0123'"),
        ("/jobs/0123/more", 404, "There is no route"),
        ("/jobs/0123/cancel", 405, "does not take GET"),
        ("/?status=done", 422, "status: "),
        ("/?cursor=x", 422, "cursor: "),
        ("/sweeps/0123", 404, "There is no sweep '0123'"),
    ],
)
def test_a_refusal_is_a_page(site, path, status, words):
    assert words in Page(site.http.get(path), status).text


def test_a_job_shows_its_values_arrays_warnings_stats_and_log(site):
    ending = {
        "values": {"loss": 0.123456789, "report": {"steps": 9, "converged": True}, "eigenvalues": [3.0, -1e-9]},
        "tensors": {"grad/fc.weight": {"shape": [10, 32], "dtype": "float32"}},
        "result_bytes": 1536,
        "warnings": ["Mind the dropout."],
        "stats": {"run_s": 75.0, "peak_memory_mib": 2048, "device": "cpu"},
    }
    text = Page(site.http.get(f"/jobs/{ended_job(site, ending, b'1%' + bytes([13]) + b'100%')}")).text
    for words in ("loss0.123457", "report.steps9", "report.convergedyes", "3, -1e-09", "grad/fc.weight10 × 32float32"):
        assert words in text
    for words in ("Mind the dropout.", "1 min 15 s", "2 GiB", "Download result (1.5 KiB)", " 100%"):
        assert words in text


def test_a_checks_findings_read_as_errors_and_misshapen_ones_as_values(site):
    found = ended_job(site, {"values": {"ok": False, "findings": [fault("cut")] * 2}}, kind="check")
    assert Page(site.http.get(f"/jobs/{found}")).text.count("cut, line 7, in cut cut What to do. cut") == 2
    sound = ended_job(site, {"values": {"ok": True, "findings": []}}, kind="check")
    assert "found nothing wrong" in Page(site.http.get(f"/jobs/{sound}")).text
    odd = ended_job(site, {"values": {"findings": [1, {"code": 2}]}}, kind="check")
    assert "findings1, {code: 2}" in Page(site.http.get(f"/jobs/{odd}")).text
    assert "2 findings" in Page(site.http.get("/")).text


@pytest.mark.parametrize(
    "fields",
    [
        {"model": {"format": "source", "source": {"part": "code"}, "factory": "Line", "args": ["x" * 9000]}},
        {"model": {"format": "source", "source": {"part": "code"}, "factory": "Line", "kwargs": {"x": "x" * 9000}}},
        {"model": {"format": "pickle", "checkpoint": {"part": "code"}, "weights": {"inline": {"w": [1.0]}}}},
        {"model": {"format": "transformers", "config": {"part": "code"}, "checkpoint": {"shards": [{"part": "code"}]}}},
        {"model": {"format": "layers", "layers": [{"type": "Tanh"}] * 900}, "data": [{"part": "code"}]},
        {"data": [{"part": "code", "target": "y", "columns": [f"column {n}" for n in range(2000)]}]},
        {"loss": {"name": "mine", "source": {"part": "code"}}, "params": [f"layer {n}" for n in range(2000)]},
    ],
)
def test_a_request_is_shown_whatever_was_too_long_to_keep(site, fields):
    sent = send(site.http, **fields)
    assert sent.status_code == 202, sent.text
    reply = site.http.get(f"/jobs/{sent.json()['id']}")
    assert "Every field, as JSON" in Page(reply).text
    assert len(reply.content) < 20_000


@pytest.mark.parametrize("header", ["", "run-7", "key=k&total=2", "key=k&checkpoint=a&total=0"])
def test_a_misshapen_sweep_is_refused(site, header):
    assert "Write it as in key=" in refusal(send(site.http, {"Gradserve-Sweep": header}), 422, "invalid_request")


def test_jobs_with_other_tags_are_of_another_sweep(site):
    header = {"Gradserve-Sweep": "key=k&checkpoint=a&total=2"}
    first, second, other = (send(site.http, header, tags=[tag]).json()["sweep"]["id"] for tag in "xxy")
    assert first == second != other


def test_a_job_opens_though_its_request_or_its_kind_is_unknown(site):
    id = ended_job(site, {"values": {"answer": 42}})
    head = site.redis.hget(f"gs:job:{id}", "head").replace('"grad"', '"newer"')
    site.redis.hset(f"gs:job:{id}", mapping={"head": head, "request": '{"kind": "newer"}'})
    text = Page(site.http.get(f"/jobs/{id}")).text
    assert "answer42" in text
    assert "It cannot be read" in text


def test_what_a_job_wrote_stays_text(site):
    text = HOSTILE + "\u202e\x1b"
    ending = {
        "values": {text: text, "loss": [text], "findings": [fault(text) | {"code": text}]},
        "tensors": {text: {"shape": [], "dtype": text}},
        "warnings": [text],
        "stats": {"device": text},
    }
    ids = [ended_job(site, it, text.encode(), kind="check", tags=[text]) for it in (ending, {"error": fault(text)})]
    for reply in (site.http.get("/", params={"tag": text}), *(site.http.get(f"/jobs/{id}") for id in ids)):
        page = Page(reply)
        assert HOSTILE + r"\u202e\x1b" in page.text
        assert not {"\u202e", "\x1b"} & set(reply.text)
        assert (page.all("onerror"), "marquee" in dict(page.elements)) == ([], False)


def test_huge_outputs_make_a_small_page(site):
    long = "x" * 50_000
    ending = {
        "values": {"loss": [[0.5] * 300] * 300, long: long, "findings": [fault(long)] * 2 + [fault("x")] * 900}
        | {f"v{n}": n for n in range(9000)},
        "tensors": {f"t{n}": {"shape": [1] * 70, "dtype": "float32"} for n in range(2000)},
        "warnings": [long] * 30,
        "stats": {"run_s": 1e300, "peak_memory_mib": 1e300},
    }
    for it in (ending, {"error": fault(long)}):
        reply = site.http.get(f"/jobs/{ended_job(site, it, b'line ' * 300_000 + b'the end', kind='check')}")
        assert "line the end" in Page(reply).text
        assert len(reply.content) < 200_000
    assert len(site.http.get("/").content) < 10_000


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text().map(lambda text: text * 99),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(VALUES, st.floats())
@settings(max_examples=30)
def test_any_value_is_worded_shortly(value, number):
    assert len(brief(value)) <= 301
    assert max(len(duration(number)), len(size(number))) <= 20


def test_the_reference_has_every_route_and_field_and_no_dead_link(site):
    document = site.http.get("/openapi.json").json()
    page = Page(site.http.get("/docs", headers={"Authorization": ""}))
    for path, route in document["paths"].items():
        assert path.startswith(("/v1/", "/healthz", "/readyz", "/metrics"))
        assert all(f"{method.upper()} {path}" in page.text for method in route)
    assert all(name in page.text for kind in KINDS.values() for name in kind.request.model_fields)
    assert 'which "largest" | "smallest" | "magnitude" Which end of the spectrum. default "largest"' in page.text
    assert {link[1:] for link in page.all("href") if link.startswith("#")} <= set(page.all("id"))


@pytest.mark.parametrize(
    ("path", "key", "status"),
    [
        ("/", "", 401),
        ("/docs", "", 200),
        ("/jobs/0", "", 401),
        ("/", "Bearer a-key", 200),
        ("/docs", "Bearer a-key", 200),
        ("/jobs/0", "Bearer a-key", 404),
    ],
)
def test_a_page_loads_only_our_own_files_and_cannot_be_framed(site, path, key, status):
    reply = site.http.get(path, headers={"Authorization": key})
    policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
    assert set(policy.values()) == {"'none'", "'self'"}
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    page = Page(reply, status)
    for address in {*page.all("src"), *page.all("href")}:
        assert address.startswith("#") or site.http.get(address).status_code == 200
