"""A browser without JavaScript, and a worker that writes whatever it is told to."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import httpx

from gradserve_common.protocol.records import Progress
from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.buckets.bucket import log_key
from gradserve_common.store.queue.views import Ending
from gradserve_service.dashboard.credentials import PROOF
from tests.service.line_job import send

HOSTILE = "\"'></pre></td><img src=x onerror=document.title='ran'><marquee>{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, reply, status=200):
        super().__init__()
        assert (reply.status_code, reply.headers["content-type"]) == (status, "text/html; charset=utf-8"), reply.text
        self.elements, self.text = [], ""
        self.feed(reply.text)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        """Each value of this attribute."""
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    @property
    def jobs(self):
        return [id.removeprefix("job-") for id in self.all("id") if id.startswith("job-")]


def ask(method, url, **options):
    """With no key and no cookie but those given."""
    return httpx.request(method, url, timeout=60, trust_env=False, **options)


def sign_in(url, key="a-key", headers=None):
    return ask("POST", f"{url}/sign-in", data={"key": key}, headers=headers)


def session_for(url, key="a-key"):
    """The headers that the dashboard's script sends in place of the key."""
    given = sign_in(url, key).headers
    return {"Cookie": given["set-cookie"].partition(";")[0], PROOF: given[PROOF], "Authorization": ""}


def with_store(cluster, step):
    async def run():
        # Nothing renews a lease that is taken here.
        settings = Settings(redis_url=cluster.settings["redis_url"], blob_url=str(cluster.blobs), lease_seconds=3600)
        async with open_store(settings) as store:
            return await step(store)

    with ThreadPoolExecutor(1) as thread:  # Playwright keeps a loop running in this one
        return thread.submit(asyncio.run, run()).result()


def ended_job(cluster, ending, log=b"", headers=None, **fields):
    async def finish(store):
        claim = await store.attempts.claim("cpu", "slot")
        await store.bucket.put(log_key(claim.tenant, claim.job_id, claim.attempt), log)
        await store.attempts.finish(claim, Progress(), Ending(**ending))
        return claim.job_id

    send(cluster.http, headers, device="cpu", **fields).raise_for_status()
    return with_store(cluster, finish)
