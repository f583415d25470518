"""Finding a job in Chromium. There is no worker, so each job stays as the test leaves it."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.store.queue.workers import Workers
from tests.dashboard.chromium import PHONE, visit
from tests.dashboard.visitor import HOSTILE, ended_job, with_store
from tests.service.line_job import BOB, send

# Those that a reader sees whole: not cut off by their cell, nor off the screen.
TAGS_IN_VIEW = """row => [...row.querySelectorAll('.tag')].filter(tag => {
  const [own, cell] = [tag, tag.closest('td')].map(node => node.getBoundingClientRect());
  return own.right <= Math.min(cell.right, innerWidth) + 1 && own.bottom <= cell.bottom + 1;
}).map(tag => tag.textContent)"""


def sent(site, headers=None, **fields):
    return send(site.http, headers, device="cpu", **fields).json()["id"]


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_every_tag_is_in_view(browser, site, screen):
    shared = ["resnet50-imagenet-baseline", "learning-rate=0.0003", "weight-decay=0.05"]
    tags = {sent(site, tags=[*shared, last]): [*shared, last] for last in ("seed=1", "seed=2")}
    long = [sent(site, tags=[f"{'runs/' * 30}{last}"]) for last in "ab"]
    with visit(browser, site, **screen) as page:
        assert {id: page.locator(f"#job-{id}").evaluate(TAGS_IN_VIEW) for id in tags} == tags
        assert [page.locator(f"#job-{id}").evaluate(TAGS_IN_VIEW)[0][-2:] for id in long] == ["/a", "/b"]


@pytest.mark.parametrize("stays_in_memory", [True, False])
def test_the_filters_are_those_of_the_list_after_going_back(browser, cluster, stays_in_memory):
    """With no keys, since a page that is signed in is fetched afresh."""
    cluster.start_service()
    waiting = sent(cluster)
    with browser.new_context(base_url=cluster.url) as context:
        (page := context.new_page()).goto("/")
        if not stays_in_memory:
            page.evaluate("addEventListener('unload', () => {})")  # Chromium keeps no page that has this listener
        page.get_by_label("Status").select_option("failed")
        page.get_by_label("Kind").select_option("hvp")
        page.get_by_label("Tag").fill("none")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#no-match")).to_be_visible()
        page.go_back(wait_until="commit")
        page.wait_for_function("() => document.readyState === 'complete' && location.search === ''")
        expect(page.locator("#list .id")).to_have_text([waiting])
        for label in ("Status", "Kind", "Tag"):
            expect(page.get_by_label(label)).to_have_value("")


def test_pages_are_counted_and_lead_both_ways(browser, site):
    ids = [sent(site, tags=["many"]) for _ in range(60)][::-1]
    sent(site)
    with visit(browser, site, "/?tag=many") as page:
        for link, first, last in [
            (None, 0, 25),
            ("Older", 25, 50),
            ("Older", 50, 60),
            ("Newer", 25, 50),
            ("Newer", 0, 25),
        ]:
            if link:
                page.get_by_role("link", name=link).click()
            expect(page.locator("#count")).to_have_text(f"{first + 1}–{last} of 60")
            expect(page.locator("#list .id")).to_have_text(ids[first:last])
            assert page.get_by_role("link", name="Newer").count() == (first > 0)
            assert page.get_by_role("link", name="Older").count() == (last < 60)


def test_addresses_and_filters_are_taken_as_they_were_meant(browser, site):
    tagged, spaced, plain = sent(site, tags=["sweep"]), sent(site, tags=["run "]), sent(site, tags=["run"])
    everything = [plain, spaced, tagged]
    with visit(browser, site, "/jobs") as page:
        for address, ids in {
            "/jobs/?tag=sweep": [tagged],
            "/?utm_source=x": everything,
            "/?status=Queued+&kind=+grad&fbclid=1": everything,
            "/?tag=run+": [spaced],
            "/?tags=sweep": everything,
        }.items():
            page.goto(address)
            expect(page.locator("#list .id")).to_have_text(ids)
            assert page.get_by_text("Did you mean tag?").count() == ("tags=" in address)
        page.get_by_label("Tag").fill("sweep ")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#list .id")).to_have_text([tagged])
        page.goto(f"/jobs/{tagged}?utm_source=x")
        expect(page.locator("h1")).to_contain_text(tagged)
        page.goto("/dashboard")
        page.get_by_role("link", name="Back to the jobs").click()
        expect(page.locator("#list .id")).to_have_text(everything)  # still signed in


def test_a_job_says_why_it_waits_and_names_nothing_of_another_tenants(browser, site):
    async def start_next(store):
        slot = WorkerInfo(id="slot", device="cpu", device_name="", threads=1, memory_mib=1, python="3", packages={})
        workers = Workers(store.database, 10)
        workers._lifetime = 3600  # nothing renews it
        await workers.announce("cpu", slot)
        await store.attempts.claim("cpu", "slot")

    others = sent(site, BOB, tags=["bobs-secret"], kind="check")
    with_store(site, start_next)
    with visit(browser, site) as page:
        expect(page.locator("#workers .status")).to_have_text("ready")  # until ann has to wait
        first, second = sent(site), sent(site)
        expect(page.locator(f"#job-{first} .outcome")).to_have_text(
            "The only cpu slot is busy with another tenant's work."
        )
        expect(page.locator("#workers .status")).to_have_text("in use")
        expect(page.locator("#list .id")).to_have_text([second, first])
        seen = page.content()
        page.get_by_role("link", name=second).click()
        expect(page.locator("#why")).to_contain_text("another tenant's work. It is behind 1 other job of yours.")
        assert [word for word in ("bob", others) if word in seen + page.content()] == []

        site.http.post(f"/v1/jobs/{others}/cancel", headers=BOB)
        with_store(site, start_next)
        expect(page.locator("#why p")).to_have_text("The only cpu slot is busy with your own work.")
        page.goto(f"/jobs/{send(site.http, device='cuda').json()['id']}")
        expect(page.locator("#why")).to_contain_text("No live worker has a cuda device")


def test_a_sweep_that_is_cut_short_says_so_and_is_its_tenants_alone(browser, site):
    part = {"Gradserve-Sweep": urlencode({"key": "k", "checkpoint": HOSTILE, "total": 3})}
    done = ended_job(site, {"values": {"loss": 0.5}}, headers=part)
    with visit(browser, site) as page:
        expect(page.locator("#list .outcome")).to_have_text("1 succeeded, 2 not sent")
        page.get_by_role("link", name="Sweep of 3 checkpoints").click()
        expect(page.locator("h1 .status")).to_have_text("incomplete")
        expect(page.locator(f"#job-{done} .name")).to_have_text(HOSTILE)
        assert site.http.get(page.url, headers=BOB).status_code == 404
        sent(site, part)
        expect(page.locator("h1 .status")).to_have_text("running")
