"""The dashboard in Chromium, over a real worker."""

import http.server
import threading

import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file

from gradserve_common.store.access.keys import Keys
from tests.dashboard.chromium import enter, expect_plot, go_to, sign_out, submit, visit
from tests.dashboard.visitor import HOSTILE, ask, ended_job, with_store
from tests.service.line_job import send


def expect_cleared(page, *secrets):
    expect(page.get_by_label("API key")).to_be_visible()
    assert [secret for secret in ("Sign out", *secrets) if secret in page.content()] == []


def test_one_signs_in_filters_downloads_cancels_and_signs_out(browser, service):
    done, waiting = submit(service, tags=["plain"]), submit(service, wait=0, device="cuda", tags=["plain"])
    with visit(browser, service, "/?tag=plain") as page:
        expect(page.locator("#list .id")).to_have_text([waiting, done])
        expect(page.locator("#workers")).to_contain_text("cpu 1 thread")
        page.get_by_label("Status").select_option("succeeded")
        page.get_by_label("Kind").select_option("grad")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#list .id")).to_have_text([done])
        page.get_by_role("link", name=done).click()
        expect(page.locator("#logs pre")).to_contain_text("forward ran")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download result").click()
        assert load_file(download.value.path())["grad/w"].tolist() == [30.0]
        page.goto(f"/jobs/{waiting}")
        page.get_by_role("button", name="Cancel job").click()
        expect(page.locator("h1 .status")).to_have_text("canceled")
        sign_out(page)


def test_progress_is_live_and_keeps_focus_selection_and_scroll(browser, service, start_long_job):
    slow = start_long_job()
    with visit(browser, service, viewport={"width": 1000, "height": 260}) as page:
        count = page.locator(f"#job-{slow} .count")
        expect(count).to_contain_text("/ 3000 batches")
        page.get_by_label("Tag").fill("half typed")
        page.get_by_role("link", name=slow).focus()
        page.evaluate("getSelection().selectAllChildren(document.activeElement); scrollTo(0, 40)")
        before = count.text_content()
        newer = submit(service, wait=0)
        expect(page.locator("#list .id").first).to_have_text(newer)
        expect(count).not_to_have_text(before)
        state = "[document.activeElement.textContent, String(getSelection()), scrollY, document.cookie]"
        assert page.evaluate(state) == [slow, slow, 40, ""]
        expect(page.get_by_label("Tag")).to_have_value("half typed")

        page.goto(f"/jobs/{newer}")
        expect(page.locator("h1 .status")).to_have_text("queued")
        service.http.post(f"/v1/jobs/{slow}/cancel")
        expect(page.get_by_role("link", name="Download result")).to_be_visible()
        expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
        expect_plot(page)


def test_a_failure_shows_its_line_and_hint_and_hostile_text_stays_text_on_a_phone(browser, service):
    line = f"print({HOSTILE!r} * 9); raise ValueError({HOSTILE!r})"
    with visit(browser, service, viewport={"width": 360, "height": 700}) as page:
        failed = submit(service, line, tags=[HOSTILE, "w" * 200])
        expect(page.locator(f"#job-{failed} .outcome")).to_contain_text(HOSTILE)  # it came through the script
        record = service.http.get(f"/v1/jobs/{failed}").json()
        for path in (None, "/docs", f"/jobs/{failed}"):
            if path:
                go_to(page, path)
            assert page.locator("marquee, [onerror]").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.locator(".where")).to_contain_text("line.py, line 10, in forward")
        expect(page.locator(".where pre")).to_contain_text("raise ValueError")
        expect(page.locator(".hint")).to_contain_text(record["error"]["hint"])
        page.get_by_text("Traceback", exact=True).click()
        expect(page.locator("details[open] pre")).to_contain_text(HOSTILE)
        expect(page.locator("#logs pre")).to_contain_text(HOSTILE * 9)


def test_a_page_says_when_it_is_stale_and_asks_again_for_a_key_once_signed_out(browser, service):
    with visit(browser, service) as page:
        page.context.set_offline(True)
        expect(page.locator("#stale")).to_be_visible()
        page.context.clear_cookies()
        page.context.set_offline(False)
        expect(page.get_by_label("API key")).to_be_visible()
        expect(page.locator("#stale")).to_be_hidden()
        expect(page.locator("#list")).to_have_count(0)


def test_with_no_keys_pages_work_without_javascript(browser, cluster):
    cluster.start_service()
    done = ended_job(cluster, {}, b"printed", tags=["plain"])
    waiting = send(cluster.http).json()["id"]
    with browser.new_context(base_url=cluster.url, java_script_enabled=False) as context:
        page = context.new_page()
        page.goto("/")
        page.get_by_label("Tag").fill("plain")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#list .id")).to_have_text([done])
        page.get_by_role("link", name=done).click()
        page.get_by_role("link", name="Open as text").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Save as text").click()
        assert download.value.path().read_text() == "printed"
        page.goto(f"/jobs/{waiting}")
        page.get_by_role("button", name="Cancel job").click()
        expect(page.locator("h1 .status")).to_have_text("canceled")


def test_the_form_says_why_it_does_not_sign_in(browser, service):
    with browser.new_context(java_script_enabled=False) as context:
        (page := context.new_page()).goto(service.url)
        assert "needs JavaScript" in page.locator("main").inner_text()
        expect(page.get_by_label("API key")).to_be_hidden()
    with browser.new_context() as context:
        (page := context.new_page()).goto(service.url)
        enter(page, "wrong-key")
        expect(page.get_by_role("alert")).to_contain_text("not known here")
        page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('blocked') } }")
        enter(page, "a-key")
        expect(page.get_by_role("alert")).to_contain_text("keeps no cookies or storage")


def test_links_reloads_new_tabs_bookmarks_and_the_back_button_work(browser, service):
    done = submit(service, tags=["roaming"])
    with visit(browser, service, "/?tag=roaming", viewport={"width": 1000, "height": 260}) as page:
        page.get_by_role("link", name=done).click()
        expect_plot(page)
        page.get_by_role("link", name="Open as text").scroll_into_view_if_needed()
        page.wait_for_function("() => scrollY > 0 && history.state?.scrollY === scrollY")
        page.get_by_role("link", name="Open as text").click()
        expect(page.locator("#whole-log")).to_contain_text("forward ran")
        page.reload()
        expect(page.locator("#whole-log")).to_contain_text("forward ran")
        page.go_back(wait_until="commit")
        expect_plot(page)
        page.wait_for_function("() => scrollY > 0")
        with page.expect_download() as download:
            page.get_by_role("link", name="Save as SVG").click()
        assert "<svg" in download.value.path().read_text()
        page.go_back(wait_until="commit")
        expect(page.locator("#list .id")).to_have_text([done])

        tab = page.context.new_page()
        tab.goto(f"/v1/jobs/{done}/logs")
        expect(tab.locator("#whole-log")).to_contain_text("forward ran")
        tab.goto("/jobs/0")
        expect(tab.locator("#refusal")).to_contain_text("There is no job")


def test_another_port_gets_the_cookie_and_nothing_by_it_and_its_links_to_us_work(browser, service):
    done, cookies = submit(service), []

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="{service.url}/jobs/{done}">the job</a>'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as other, browser.new_context() as context:
        threading.Thread(target=other.serve_forever, args=[0.05], daemon=True).start()
        (page := context.new_page()).goto(service.url)
        enter(page, "a-key")
        page.get_by_role("button", name="Sign out").wait_for()
        for host in ("127.0.0.1", "localhost"):  # the same site, and another
            page.goto(f"http://{host}:{other.server_port}")
            assert page.evaluate("localStorage.length") == 0
            page.get_by_role("link").click()
            expect(page.locator("h1")).to_contain_text(done)
        other.shutdown()
    assert cookies[0].startswith("gradserve_session=")
    for path in ("/", f"/jobs/{done}", f"/v1/jobs/{done}/result"):
        assert ask("GET", service.url + path, headers={"Cookie": cookies[0]}).status_code == 401


@pytest.mark.parametrize("ending", ["sign out", "revoke"])
def test_the_end_of_a_session_clears_every_tab_and_the_history(browser, service, ending):
    key, _ = with_store(service, lambda store: Keys(store.database, {}).create("ann"))
    done = submit(service, tags=["private"])
    with visit(browser, service, f"/jobs/{done}", key) as page:
        page.get_by_role("link", name="private").click()
        expect(page.locator("#list .id").first).to_have_text(done)
        still, hidden = (page.context.new_page() for _ in range(2))
        still.goto(f"/jobs/{done}/log")
        hidden.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        hidden.goto("/")
        for tab in (still, hidden):
            expect(tab.locator("main")).to_contain_text(done)

        if ending == "revoke":
            with_store(service, lambda store: Keys(store.database, {}).revoke(key))
        else:
            sign_out(page)
        for tab in (page, still, hidden):
            expect_cleared(tab, done, "private", "forward ran")
        page.go_back(wait_until="commit")
        expect_cleared(page, done, "private", "forward ran")

        enter(page, "a-key")
        for tab in (page, still, hidden):
            expect(tab.locator("main")).to_contain_text(done)


@pytest.mark.parametrize("path", ["/jobs/{}/log", "/"])
def test_a_lone_tab_that_does_not_refresh_notices_a_revoked_key(browser, service, path):
    key, _ = with_store(service, lambda store: Keys(store.database, {}).create("ann"))
    done = submit(service)
    with visit(browser, service, path.format(done), key) as page:
        page.evaluate("hidden => { Object.defineProperty(document, 'hidden', {value: hidden}) }", path == "/")
        with_store(service, lambda store: Keys(store.database, {}).revoke(key))
        expect_cleared(page, done)


def test_a_page_is_put_away_empty_and_signing_out_needs_no_service(browser, service):
    """Chromium keeps no page that came with a 401 for the back button, so the test sends the events."""
    done = submit(service)
    with visit(browser, service, f"/jobs/{done}/log") as page:
        fire = "name => (dispatchEvent(new PageTransitionEvent(name, {persisted: true})), document.body.innerHTML)"
        assert done not in page.evaluate(fire, "pagehide")
        page.evaluate(fire, "pageshow")
        expect(page.locator("h1")).to_contain_text(done)

        page.context.set_offline(True)
        page.get_by_role("button", name="Sign out").click()
        assert done not in page.content()
        page.context.set_offline(False)
        expect_cleared(page, done)
