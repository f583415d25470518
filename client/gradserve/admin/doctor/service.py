"""A service as its users see it: over HTTP, with their key."""

import os
from collections.abc import Iterator

import httpx

from gradserve._transport.api import Api
from gradserve.admin.doctor.findings import Finding
from gradserve.admin.doctor.slots import check_slots
from gradserve.errors import RequestError
from gradserve_common.protocol.records import WorkerList

UNREACHABLE = "Check the address, that the service is running, and that no firewall or proxy is in the way."
NEW_KEY = "Set GRADSERVE_API_KEY to a key from whoever runs the service; `gradserve keys` makes one there."


def check_service(url: str) -> Iterator[Finding]:
    key = os.environ.get("GRADSERVE_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        yield Finding("key", "broken", "GRADSERVE_API_KEY has characters that no key has.", "Copy it again.")
        return
    try:
        api = Api(url, None, 0, None)
    except RequestError:  # its text quotes the address, which may hold a password
        yield Finding("service", "broken", "Its address is not an HTTP URL.", "Write it as http://HOST:8000.")
        return
    address = httpx.URL(api.url)
    name = f"{address.scheme}://{address.netloc.decode()}{address.path.rstrip('/')}"
    try:
        with httpx.Client(
            base_url=address, mounts={"all://": httpx.HTTPTransport(proxy=api.proxy)}, timeout=10
        ) as http:
            yield from _ask(http, name, key)
    except httpx.HTTPError as error:
        fix = UNREACHABLE
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "Use the host name in its certificate. For a private authority, set SSL_CERT_FILE to its certificate."
        yield Finding("service", "broken", f"{name} does not answer: {str(error) or type(error).__name__}.", fix)


def _ask(http: httpx.Client, name: str, key: str) -> Iterator[Finding]:
    alive = http.get("/healthz")
    if _field(alive, "status") != "alive":
        message = f"{name} answers (HTTP {alive.status_code}), but not as gradserve does. {_field(alive, 'detail')}"
        yield Finding("service", "broken", message.strip(), "Check the scheme, the port, and any proxy in front of it.")
        return
    yield Finding("service", "ok", f"{name} answers.")
    listing = http.get("/v1/workers", headers={"Authorization": f"Bearer {key}"} if key else {})
    if listing.status_code in (401, 403):
        yield Finding("key", "broken", "The service refuses this key." if key else "The service needs a key.", NEW_KEY)
    elif listing.is_success:
        yield Finding("key", "ok", "The service lets this key in." if key else "The service needs none.")
        slots = WorkerList.model_validate_json(listing.content).items
        yield from check_slots(slots)
        if all(slot.fault for slot in slots):
            return  # which is why it is not ready
    if not (ready := http.get("/readyz")).is_success:
        message = f"It is not ready (HTTP {ready.status_code}). {_field(ready, 'detail')}"
        yield Finding("service", "broken", message.strip(), "Run `gradserve doctor` where the service runs.")
    elif not listing.is_success and listing.status_code not in (401, 403):
        message = f"It does not list its workers (HTTP {listing.status_code}). {_field(listing, 'detail')}"
        yield Finding("service", "broken", message.strip(), "Look in its log, and in that of any proxy in front of it.")


def _field(reply: httpx.Response, name: str) -> str:
    try:
        return str(reply.json()[name])
    except (ValueError, KeyError, TypeError):
        return ""
