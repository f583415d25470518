import hashlib
import json

import pytest

from gradserve_common.store.access.keys import Keys
from gradserve_common.store.access.sessions import MAX_PER_KEY, Sessions
from gradserve_service.dashboard.credentials import PROOF
from tests.cluster import free_port
from tests.dashboard.visitor import Page, ask, ended_job, session_for, sign_in, with_store
from tests.service.line_job import refusal, send

PAGES = {("GET", path) for path in ("/", "/signed-in", "/jobs/{id}", "/jobs/{id}/log", "/sweeps/{id}")}
PAGES |= {("POST", "/jobs/{id}/cancel"), ("POST", "/sweeps/{id}/cancel")}


def test_a_session_is_guarded_and_holds_nothing_of_the_key(site):
    reply = sign_in(site.url, " a-key ")
    assert (reply.status_code, reply.headers["cache-control"]) == (204, "no-store")
    pair, *flags = reply.headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=strict"} <= set(flags)
    assert "Secure" not in flags
    assert "a-key" not in str(reply.headers.raw)
    page = site.http.get("/", headers={"Cookie": pair, PROOF: reply.headers[PROOF], "Authorization": ""})
    stored = str([(name, site.redis.get(name)) for name in site.redis.keys("gs:session:*")])
    for secret in (pair.partition("=")[2], reply.headers[PROOF]):
        refusal(site.http.get("/v1/jobs", headers={"Authorization": f"Bearer {secret}"}), 401, "unauthorized")
        assert secret not in stored + page.text + site.log.read_text()
    assert all(site.redis.ttl(name) > 0 for name in site.redis.keys("gs:session*"))
    assert "a-key" not in page.text + site.log.read_text()


def test_behind_tls_the_cookie_is_secure(site):
    for headers in ({"X-Forwarded-Proto": "https"}, {"Origin": site.url.replace("http:", "https:")}):
        assert "; Secure" in sign_in(site.url, headers=headers).headers["set-cookie"]


@pytest.mark.parametrize("key", ["", "wrong-key", "é\x00"])
def test_a_wrong_key_is_refused_and_not_repeated(site, key):
    reply = sign_in(site.url, key)
    assert (Page(reply, 401).all("value"), {"set-cookie", PROOF.lower()} & set(reply.headers)) == ([], set())


def test_a_key_in_the_address_neither_admits_nor_comes_back(site):
    reply = site.http.get("/?key=a-key", headers={"Authorization": ""})
    assert (reply.status_code, "a-key" in reply.text) == (401, False)


def test_a_huge_form_or_another_origins_is_refused(site):
    Page(sign_in(site.url, "k" * 20_000), 413)
    Page(sign_in(site.url, headers={"Origin": "http://127.0.0.1:1"}), 403)


def opened_by(site, headers, id, query=""):
    """Every route that needs a key, and that these headers open."""
    paths = site.http.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path in paths.keys() - {"/healthz", "/readyz"} for method in paths[path]}
    routes |= PAGES
    routes |= {("HEAD", path) for method, path in routes if method == "GET"}
    headers = headers | {"Origin": site.url, "Sec-Fetch-Site": "same-origin"}
    return {
        (method, path)
        for method, path in routes
        if site.http.request(method, path.replace("{id}", id) + query, headers=headers).status_code != 401
    }


def test_half_a_session_opens_nothing(site):
    id, session, other = send(site.http).json()["id"], session_for(site.url), session_for(site.url)
    token = session["Cookie"].partition("=")[2]
    for spoilt in ({PROOF: ""}, {PROOF: token}, {PROOF: other[PROOF]}, {"Cookie": ""}):
        assert opened_by(site, session | spoilt, id) == set()
        site.http.post("/sign-out", headers=session | spoilt)
        sign_in(site.url, "b-key", session | spoilt)
    assert "queued" in Page(site.http.get(f"/jobs/{id}", headers=session)).text


def test_a_whole_session_opens_only_the_pages_of_its_tenant(site):
    id = send(site.http).json()["id"]
    assert {route for route in opened_by(site, session_for(site.url), id) if route[0] != "HEAD"} == PAGES
    bobs = session_for(site.url, "b-key") | {"Origin": site.url}
    for method, path in (("GET", f"/jobs/{id}"), ("GET", f"/jobs/{id}/log"), ("POST", f"/jobs/{id}/cancel")):
        assert site.http.request(method, path, headers=bobs).status_code == 404


def test_a_link_opens_one_file_for_one_session(site):
    id, other_id = ended_job(site, {}, b"printed"), ended_job(site, {})
    session = session_for(site.url)
    cookie = session | {PROOF: ""}
    page = Page(site.http.get(f"/jobs/{id}/log", headers=session))
    (link,) = (address for address in page.all("href") if address.startswith("/v1/"))
    path, query = link[: link.index("?")], link[link.index("?") :]

    reply = site.http.get(link, headers=cookie)
    assert reply.text == "printed"
    assert (reply.headers["cache-control"], reply.headers["x-frame-options"]) == ("no-store", "DENY")
    assert opened_by(site, cookie, id, query) == {(method, "/v1/jobs/{id}/logs") for method in ("GET", "HEAD")}
    assert opened_by(site, cookie, other_id, query) == set()
    refusal(site.http.get(f"{path}?signature=é", headers=cookie), 401, "unauthorized")
    for headers in ({"Authorization": ""}, session_for(site.url)):
        refusal(site.http.get(link, headers=headers), 401, "unauthorized")
    site.http.post("/sign-out", headers=session)
    refusal(site.http.get(link, headers=cookie), 401, "unauthorized")


def test_a_session_of_the_first_format_needs_a_new_sign_in(site):
    session = session_for(site.url)
    name = "gs:session:" + hashlib.sha256(session["Cookie"].partition("=")[2].encode()).hexdigest()
    site.redis.set(name, json.dumps({"version": 1, "key_id": json.loads(site.redis.get(name))["key_id"]}))
    Page(site.http.get("/", headers=session), 401)
    assert sign_in(site.url, headers=session).status_code == 204


def test_only_our_own_page_cancels_or_signs_out(site):
    id, session = send(site.http).json()["id"], session_for(site.url)
    others = [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Origin": site.url, "Sec-Fetch-Site": "same-site"}]
    for headers in others:
        Page(site.http.post("/sign-out", headers=session | headers), 403)
    for headers in (*others, {}):
        Page(site.http.post(f"/jobs/{id}/cancel", headers=session | headers), 403)
    assert site.http.get(f"/v1/jobs/{id}").json()["status"] == "queued"
    assert site.http.post(f"/jobs/{id}/cancel", headers=session | {"Origin": site.url}).status_code == 303
    assert site.http.get(f"/v1/jobs/{id}").json()["status"] == "canceled"


def test_a_key_has_only_so_many_sessions(site):
    async def still_open(store):
        sessions = Sessions(store.database)
        tokens = [(await sessions.open("key"))[0] for _ in range(MAX_PER_KEY + 1)]
        return [await sessions.find(token) is not None for token in tokens]

    assert with_store(site, still_open) == [False] + [True] * MAX_PER_KEY


def test_from_keyless_to_keys_on_two_services_to_no_redis(cluster):
    http, port = cluster.http, free_port()
    cluster.start_service()
    cluster.start_service(port=port)
    other = f"http://127.0.0.1:{port}"

    assert "Sign" not in Page(http.get("/")).text
    assert "only as localhost" in Page(http.get("/", headers={"Host": "example.test"}), 403).text
    Page(http.post("/jobs/0/cancel", headers={"Origin": other}), 403)
    assert "set-cookie" not in sign_in(cluster.url).headers

    key, _ = with_store(cluster, lambda store: Keys(store.database, {}).create("ann"))
    kept, left = session_for(cluster.url, key), session_for(cluster.url, key)
    assert "annSign out" in Page(http.get(other, headers=left)).text
    assert "Max-Age=0" in ask("POST", f"{other}/sign-out", headers=left).headers["set-cookie"]
    Page(http.get("/", headers=left), 401)
    Page(http.get("/", headers=kept))

    with_store(cluster, lambda store: Keys(store.database, {}).revoke(key))
    for url in (cluster.url, other):
        assert "Sign out" not in Page(http.get(url, headers=kept), 401).text

    cluster.kill(cluster.redis_process)
    for reply in (http.get("/", headers=kept), sign_in(cluster.url, key)):
        assert "Redis is not answering" in Page(reply, 503).text
    assert [http.get(path).status_code for path in ("/docs", "/static/style.css")] == [200, 200]
