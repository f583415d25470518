"""A sweep's page in Chromium. There is no worker: the test plays it."""

from urllib.parse import urlencode
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from gradserve_service.dashboard.credentials import PROOF
from gradserve_service.dashboard.pages import PAGE_JOBS
from tests.dashboard.chromium import PHONE, drawn, visit
from tests.dashboard.visitor import HOSTILE, Page, ask, ended_job, session_for, with_store
from tests.service.line_job import BOB, refusal, send

MARKUP = "<b>$x$&</b>"  # short, so that an axis shows it whole


def part(checkpoint, total, key="k"):
    return {"Gradserve-Sweep": urlencode({"key": key, "checkpoint": checkpoint, "total": total})}


def record_of(site, id):
    return site.http.get(f"/v1/jobs/{id}").json()


def page_of(site, id):
    return f"/sweeps/{record_of(site, id)['sweep']['id']}"


def texts_in(svg):
    return {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}


def test_cancel_ends_every_unended_job_of_the_sweep_and_no_other(browser, site):
    total = 2 * PAGE_JOBS + 3
    done = ended_job(site, {}, headers=part("first", total))
    unended = [send(site.http, part(step, total), device="cpu").json()["id"] for step in range(total - 1)]
    with_store(site, lambda store: store.attempts.claim("cpu", "slot"))
    others = [send(site.http, headers).json()["id"] for headers in (None, part("first", total, "another"))]
    path = page_of(site, done)
    assert site.http.post(f"{path}/cancel", headers=BOB).status_code == 404
    with visit(browser, site, path, **PHONE) as page:
        expect(page.locator("#statuses a")).to_contain_text([f"{total - 2} queued", "1 running", "1 succeeded"])
        page.get_by_role("button", name="Cancel its jobs").click()
        expect(page.locator("h1 .status")).to_have_text("canceled")
        expect(page.get_by_role("button", name="Cancel its jobs")).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)
    assert {record_of(site, id)["status"] for id in unended} == {"canceled"}
    assert [record_of(site, id)["status"] for id in (done, *others)] == ["succeeded", "queued", "queued"]


@pytest.mark.parametrize("screen", [{"color_scheme": "light"}, PHONE | {"color_scheme": "dark"}], ids=["wide", "phone"])
def test_the_curve_grows_as_jobs_succeed_and_names_stay_text(browser, site, screen):
    failed = ended_job(site, {"error": {"code": "model_error", "message": ""}}, headers=part(HOSTILE, 3))
    with visit(browser, site, page_of(site, failed), **screen) as page:

        def succeed(checkpoint, loss):
            id = ended_job(site, {"values": {"loss": loss}}, headers=part(checkpoint, 3))
            expect(page.locator(f"#job-{id} .status")).to_have_text("succeeded")
            expect(page.locator("h1 .status")).to_have_text("failed")

        plot = page.locator("#plot img")
        expect(plot).to_have_count(0)
        succeed(MARKUP, 0.5)
        assert texts_in(drawn(page)) >= {"grad over 3 checkpoints", "loss", MARKUP}

        earlier = plot.evaluate("image => image.currentSrc")
        succeed("last", 0.25)
        expect(plot).not_to_have_js_property("currentSrc", earlier)
        assert texts_in(drawn(page)) >= {MARKUP, "last"}
        assert ("layout=narrow" in earlier) == ("viewport" in screen)
        assert (plot.evaluate("image => getComputedStyle(image).filter") != "none") == ("dark" in screen.values())
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert page.locator("marquee, [onerror], main b").count() == 0


@pytest.mark.parametrize(
    ("values", "total", "has_curve"),
    [
        ({"eigenvalues": [None, "x", 10**400, 2.0] * 9}, 2, True),
        ({"loss": 0.5}, 1024, True),
        ({"loss": 0.5}, 1025, False),
        ({"loss": "NaN"}, 2, False),
        ({"loss": {"a": []}}, 2, False),
        ({"samples": 9}, 2, False),
    ],
)
def test_a_curve_is_offered_only_where_it_can_be_drawn(site, values, total, has_curve):
    page = Page(site.http.get(page_of(site, ended_job(site, {"values": values}, headers=part("a", total)))))
    assert [site.http.get(address).status_code for address in page.all("srcset")] == [200] * has_curve


def test_a_curve_opens_only_by_its_own_link_or_its_tenants_key(site):
    path = page_of(site, ended_job(site, {"values": {"loss": 0.5}}, headers=part("a", 1)))
    session = session_for(site.url)
    cookie = session | {PROOF: ""}
    (link,) = Page(site.http.get(path, headers=session)).all("srcset")
    assert "sandbox" in site.http.get(link, headers=cookie).raise_for_status().headers["content-security-policy"]
    refusal(site.http.get(link, headers=session_for(site.url)), 401, "unauthorized")
    refusal(site.http.get(f"{path}/plot.svg", headers=cookie), 401, "unauthorized")
    refusal(site.http.get(f"{path}/plot.svg", headers=BOB), 404, "not_found")
    bookmark = ask("GET", f"{site.url}{path}/plot.svg", headers={"Cookie": session["Cookie"], "Accept": "text/html"})
    assert bookmark.headers["location"] == path
