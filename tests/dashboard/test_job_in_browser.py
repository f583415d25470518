"""A job's page in Chromium, while things change under it. There is no worker: the test plays it."""

import pytest
from playwright.sync_api import expect

from gradserve_common.protocol.records import Progress
from gradserve_common.store.buckets.bucket import log_key
from gradserve_common.store.queue.views import Ending
from tests.dashboard.chromium import enter, visit
from tests.dashboard.visitor import ended_job, with_store
from tests.service.line_job import send

SELECT = "node => getSelection().selectAllChildren(node)"


def status_of(site, id):
    return site.http.get(f"/v1/jobs/{id}").json()["status"]


def test_a_selected_status_changes_and_a_selected_log_catches_up(browser, site):
    id = send(site.http, device="cpu").json()["id"]

    async def start(store):
        claim = await store.attempts.claim("cpu", "slot")
        await store.bucket.put(log_key("ann", id, 1), b"step 1")
        return claim

    async def finish(store):
        await store.bucket.put(log_key("ann", id, 1), b"step 1\rstep 2")
        await store.attempts.finish(claim, Progress(), Ending())
        site.redis.hset(f"gs:job:{id}", "ended_at", 1)  # long ago, so the page is not live by itself

    claim = with_store(site, start)
    with visit(browser, site, f"/jobs/{id}") as page:
        expect(page.locator("h1 .status")).to_have_text("running")
        page.locator("main").evaluate(SELECT)
        with_store(site, finish)
        expect(page.locator("h1 .status")).to_have_text("succeeded")
        expect(page.locator("#logs pre")).to_have_text("step 1")
        page.evaluate("getSelection().empty()")
        expect(page.locator("#logs pre")).to_have_text("step 2")


def stop_refreshing(page):
    """Or the page could find out by itself, and take the button away before it is pressed."""
    page.route("**/jobs/*", lambda route: route.abort())
    expect(page.locator("#stale")).to_be_visible()


def test_a_cancel_after_the_sign_in_has_ended_says_that_it_did_nothing(browser, site):
    id = send(site.http).json()["id"]
    with visit(browser, site, f"/jobs/{id}") as page:
        stop_refreshing(page)
        site.redis.delete(*site.redis.keys("gs:session:*"))
        page.get_by_role("button", name="Cancel job").click()
        expect(page.get_by_role("alert")).to_have_text("The job was not canceled, because your sign-in had ended.")
        assert status_of(site, id) == "queued"
        page.unroute_all(behavior="wait")
        enter(page, "a-key")
        expect(page.locator("h1 .status")).to_have_text("queued")
        expect(page.get_by_role("alert")).to_contain_text("not canceled")
        page.get_by_role("button", name="Cancel job").click()
        expect(page.locator("h1 .status")).to_have_text("canceled")
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("offline", "may not be canceled"),
        ("ended", "had already succeeded"),
        ("deleted", "not canceled. There is no job"),
    ],
)
def test_any_other_cancel_that_fails_says_so(browser, site, cause, words):
    async def finish(store):
        await store.attempts.finish(await store.attempts.claim("cpu", "slot"), Progress(), Ending())

    id = send(site.http, device="cpu").json()["id"]
    with visit(browser, site, f"/jobs/{id}") as page:
        stop_refreshing(page)
        with_store(site, finish)
        page.context.set_offline(cause == "offline")
        if cause == "deleted":
            site.http.delete(f"/v1/jobs/{id}")
        page.get_by_role("button", name="Cancel job").click()
        expect(page.get_by_role("alert")).to_contain_text(words)


def test_a_log_with_a_progress_bar_reads_as_text(browser, site):
    bar = "\x1b[?25l\x1b[32mfit\x1b[0m 1/2\nval 0/2\r\x1b[2K\x1b[1A\x1b[2Kfit 2/2\nval 2/2\n\x1b[?25hdone"
    with visit(browser, site, f"/jobs/{ended_job(site, {}, bar.encode())}") as page:
        assert page.locator("#logs pre").text_content() == "fit 2/2\nval 2/2\ndone"
        page.get_by_role("link", name="Open as text").click()
        assert page.locator("#whole-log pre").text_content() == "fit 2/2\nval 2/2\ndone"
