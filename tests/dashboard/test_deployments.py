"""The dashboard in Chromium, in the states that only a whole deployment can be in."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect
from safetensors.numpy import load_file

from tests.cluster import Cluster, eventually, free_port
from tests.dashboard.chromium import expect_plot, sign_out, submit, visit
from tests.dashboard.proxy import Proxy
from tests.dashboard.visitor import ask
from tests.devices.fixtures import patched
from tests.machines.conftest import relay, seaweed, shared_relay  # noqa: F401
from tests.machines.seaweed import BUCKET, KEY_ID, SECRET
from tests.supervisor.test_out_of_service import FAILS_WHILE_FLAGGED

NO_WORKER = re.compile(r"no (live )?worker", re.IGNORECASE)
READY = re.compile(r"\bready\b")
NOT_ANSWERING = "The service is not answering"
LEASE_SECONDS = 8  # short, since a worker waits a lease or two in these states, but longer than a busy machine stalls
MEETS_AN_ECC_ERROR = "error = torch.AcceleratorError('CUDA error: ECC'); error.error_code = 214; raise error"


@contextmanager
def deployment(folder, **settings):
    with Cluster(folder, api_keys="ann:a-key", **settings) as cluster:
        cluster.start_service()
        cluster.http.headers["Authorization"] = "Bearer a-key"
        yield cluster


def second_tab(page, path):
    tab = page.context.new_page()
    tab.goto(path)
    return tab


def expect_words(page, words):
    expect(page.get_by_role("main")).to_contain_text(words, use_inner_text=True)


def expect_no_words(page, words):
    expect(page.get_by_role("main")).not_to_contain_text(words, use_inner_text=True)


def expect_status(page, status):
    expect(page.get_by_role("heading", level=1)).to_contain_text(status)


def expect_progress(page):
    expect_status(page, "running")
    count = page.get_by_text(re.compile(r"\d / 3,?000 batches"))
    expect(count).not_to_have_text(count.inner_text())


def cancel(page):
    page.get_by_role("button", name="Cancel job").click()
    expect_status(page, "canceled")


def downloaded_gradient(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download result").click()
    return load_file(download.value.path())["grad/w"].tolist()


def test_with_no_worker_the_pages_say_so_and_go_on_when_one_starts(browser, tmp_path):
    with deployment(tmp_path) as cluster:
        unwanted, wanted = submit(cluster, wait=0), submit(cluster, wait=0)
        with visit(browser, cluster, f"/jobs/{unwanted}") as page:
            cancel(page)
            page.goto(f"/jobs/{wanted}")
            jobs = second_tab(page, "/")
            expect_status(page, "queued")
            expect_words(page, NO_WORKER)
            expect_words(jobs, NO_WORKER)
            expect_words(jobs, "gradserve worker")

            worker = cluster.start_worker()
            expect_status(page, "succeeded")
            expect_no_words(page, NO_WORKER)
            assert downloaded_gradient(page) == [30.0]
            expect_words(jobs, READY)
            expect_no_words(jobs, NO_WORKER)

            cluster.kill(worker)
            expect_words(jobs, NO_WORKER)


def test_a_faulty_slot_shows_its_fault_until_it_works_again(browser, tmp_path):
    with deployment(tmp_path, lease_seconds=LEASE_SECONDS) as cluster, visit(browser, cluster) as jobs:
        cluster.start_worker(patched(tmp_path / "patch", FAILS_WHILE_FLAGGED))
        expect_words(jobs, READY)
        (tmp_path / "patch/broken").touch()
        page = second_tab(jobs, f"/jobs/{submit(cluster, MEETS_AN_ECC_ERROR, wait=0)}")
        expect_words(jobs, "out of service")
        expect_words(jobs, "uncorrectable ECC error")
        expect_no_words(jobs, READY)
        cancel(page)

        page.goto(f"/jobs/{submit(cluster, wait=0)}")
        expect_status(page, "queued")
        expect_words(page, "uncorrectable ECC error")

        (tmp_path / "patch/broken").unlink()
        expect_status(page, "succeeded")
        expect_words(jobs, READY)
        expect_no_words(jobs, "out of service")


def test_behind_tls_the_cookie_is_secure_and_nothing_leaves_https(browser, service, start_long_job, tmp_path):
    """`visit` fails if any request, or any redirect, goes to another address than the proxy's."""
    with (
        Proxy(tmp_path / "nginx", service.settings["port"]) as proxy,
        visit(browser, proxy, ignore_https_errors=True) as page,
    ):
        (cookie,) = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Strict")

        done = submit(service)
        expect(page.locator(f"#job-{done} .status")).to_have_text("succeeded")  # until then its row may move
        page.get_by_role("link", name=done).click()
        expect_plot(page)
        assert downloaded_gradient(page) == [30.0]

        page.goto(f"/jobs/{start_long_job()}")
        expect_progress(page)
        cancel(page)
        sign_out(page)


def test_a_session_from_one_service_goes_on_at_another_on_the_same_redis(browser, service, start_long_job, tmp_path):
    port, other = free_port(), free_port()
    first = service.start_service(port=port)
    with (
        Proxy(tmp_path / "nginx", port, other) as proxy,
        visit(browser, proxy, ignore_https_errors=True) as page,
    ):
        finished = second_tab(page, f"/jobs/{submit(service)}")
        expect_status(finished, "succeeded")
        page.goto(f"/jobs/{start_long_job()}")
        expect_progress(page)

        service.kill(first)
        expect(page.get_by_text(NOT_ANSWERING)).to_be_visible()
        expect_status(page, "running")  # and not the proxy's own page

        service.start_service(port=other)
        expect(page.get_by_text(NOT_ANSWERING)).to_be_hidden()
        expect_progress(page)
        assert downloaded_gradient(finished) == [30.0]
        cancel(page)


def test_signing_out_at_one_service_ends_the_session_at_the_other(browser, service):
    other = free_port()
    with visit(browser, service) as page:
        service.start_service(port=other)
        (cookie,) = page.context.cookies()
        proof = page.evaluate("localStorage.getItem('gradserve-proof')")
        session = {"Cookie": f"{cookie['name']}={cookie['value']}", "Gradserve-Proof": proof}

        def status_at_the_other():
            return ask("GET", f"http://127.0.0.1:{other}/", headers=session).status_code

        assert status_at_the_other() == 200
        page.get_by_role("button", name="Sign out").click()
        eventually(lambda: status_at_the_other() == 401)


def test_in_an_s3_outage_the_pages_say_what_is_missing_and_then_recover(browser, tmp_path, relay):  # noqa: F811
    """`relay` gives every process here the endpoint and the keys."""
    settings = {"blob_url": f"s3://{BUCKET}/dashboard", "cache_dir": tmp_path / "cache", "lease_seconds": LEASE_SECONDS}
    with deployment(tmp_path, **settings) as cluster:
        cluster.start_worker()
        done, unwanted = submit(cluster), submit(cluster, wait=0, device="cuda")
        relay.cut = f"GET /{BUCKET}/"  # so that this job is taken, and its file never reaches the worker
        stranded = submit(cluster, 'print("after the outage")', wait=0)
        relay.cut = "HTTP"
        with visit(browser, cluster) as jobs:
            finished = second_tab(jobs, f"/jobs/{done}")
            expect_status(finished, "succeeded")
            expect_words(finished, "The result and its plot will appear here")
            opened = cluster.http.get(f"/v1/jobs/{done}/result", headers={"Accept": "text/html"}, timeout=60)
            assert (opened.status_code, opened.headers["location"]) == (303, f"/jobs/{done}")
            page = second_tab(jobs, f"/jobs/{unwanted}")
            cancel(page)

            page.goto(f"/jobs/{stranded}")
            expect_words(jobs, "out of service")
            expect_words(jobs, "cannot use the blob storage")
            expect_status(page, "queued")
            expect_words(page, "cannot use the blob storage")
            shown = "".join(tab.content() for tab in (jobs, finished, page))
            assert [secret for secret in (KEY_ID, SECRET) if secret in shown] == []

            relay.reset()
            expect_status(page, "succeeded")
            expect_words(page, "after the outage")
            expect_words(jobs, READY)
            expect_words(finished, "forward ran")
            expect_plot(finished)
            assert downloaded_gradient(finished) == [30.0]
