"""A visit in a real browser."""

import json
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.cluster import eventually
from tests.service.line_job import SOURCE, job

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}
expect.set_options(timeout=60_000)  # a page whose last answer was slow waits up to 10 s before it asks again


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@contextmanager
def visit(browser, service, path="/", key="a-key", **options):
    """Signed in. Every request must go to the service, without the key in its address, and nothing may be blocked."""
    asked, complaints = [], []
    with browser.new_context(base_url=service.url, **options) as context:
        page = context.new_page()
        context.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        page.goto(path)
        enter(page, key)
        page.get_by_role("button", name="Sign out").wait_for()
        yield page
    assert asked
    assert [url for url in asked if not url.startswith(f"{service.url}/") or key in url] == []
    assert complaints == []


def go_to(page, path):
    """With keys, a page has loaded before it has fetched its content."""
    page.goto(path)
    expect(page.locator("#sign-in")).to_have_count(0)
    page.locator("main > *").first.wait_for()


def sign_out(page):
    """The page may ask for a key before the answer has come that takes the cookie away."""
    page.get_by_role("button", name="Sign out").click()
    eventually(lambda: page.context.cookies() == [])
    expect(page.get_by_label("API key")).to_be_visible()


def expect_plot(page):
    """As it arrives it moves all that is below it, which a click would then miss."""
    plot = page.get_by_role("img", name="plot")
    expect(plot).not_to_have_js_property("naturalWidth", 0)
    expect(plot).to_have_js_property("complete", True)
    expect(plot).to_be_visible()


def drawn(page):
    """The SVG of the plot that the page shows."""
    expect_plot(page)
    return page.locator("#plot img").evaluate("async image => (await fetch(image.currentSrc)).text()")


def submit(service, line='print("forward ran")', wait=60, **fields):
    """The line job, with another line in its `forward`."""
    source = SOURCE.replace(b'print("forward ran")', line.encode())
    files = {"job": (None, json.dumps(job(**fields))), "code": ("line.py", source)}
    return service.http.post("/v1/jobs", files=files, headers={"Prefer": f"wait={wait}"}).json()["id"]
