"""Aborts uploads that have stopped. S3 keeps their parts, unlisted and paid for, until someone does."""

import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from xml.etree.ElementTree import Element, ParseError, fromstring

import httpx
from obstore.store import S3Store

from gradserve_common.store.buckets.bucket import LAYOUT
from gradserve_common.store.buckets.s3_access import S3Down, S3Refuses
from gradserve_common.store.buckets.s3_signing import Signer

SILENCE_SECONDS = 30
# The parameter that asks for the next page, and the element that gives its value.
UPLOAD_MARKERS = {"key-marker": "NextKeyMarker", "upload-id-marker": "NextUploadIdMarker"}
PART_MARKERS = {"part-number-marker": "NextPartNumberMarker"}


class Parts:
    def __init__(self, store: S3Store) -> None:
        self._signer = Signer(store)
        self._trust = ssl.create_default_context()
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            self._trust.load_verify_locations(bundle)
        self._first_seen: dict[str, datetime] = {}  # not every server says when an upload began

    async def sweep(self, idle_since: datetime) -> None:
        """Of our own files only, and only if no part has arrived since that time."""
        ours, now = f"{self._signer.prefix}{LAYOUT}/", datetime.now(UTC)
        async with httpx.AsyncClient(verify=self._trust, timeout=SILENCE_SECONDS) as http:
            listed = self._list(http, "", {"uploads": "", "prefix": ours}, "Upload", UPLOAD_MARKERS)
            uploads = {
                _text(found, "UploadId"): found async for found in listed if _text(found, "Key").startswith(ours)
            }
            self._first_seen = {name: self._first_seen.get(name, now) for name in uploads}
            for name, upload in uploads.items():
                key, query = _text(upload, "Key"), {"uploadId": name}
                with suppress(FileNotFoundError):  # it has just ended
                    times = [
                        _text(part, "LastModified") async for part in self._list(http, key, query, "Part", PART_MARKERS)
                    ]
                    known = [datetime.fromisoformat(time) for time in (*times, _text(upload, "Initiated")) if time]
                    if max(known, default=self._first_seen[name]) < idle_since:
                        await self._send(http, "DELETE", key, query)

    async def _list(
        self, http: httpx.AsyncClient, key: str, query: Mapping[str, str], item: str, markers: Mapping[str, str]
    ) -> AsyncIterator[Element]:
        place: dict[str, str] = {}
        while True:
            try:
                page = fromstring(await self._send(http, "GET", key, {**query, **place}))
            except ParseError:
                raise S3Down("What answers is not S3. Check AWS_ENDPOINT_URL") from None
            for found in page.iterfind(f"{{*}}{item}"):
                yield found
            following = {name: text for name, tag in markers.items() if (text := _text(page, tag))}
            if _text(page, "IsTruncated") != "true" or following in (place, {}):
                return
            place = following

    async def _send(self, http: httpx.AsyncClient, method: str, key: str, query: Mapping[str, str]) -> bytes:
        """S3's answer is never quoted, since it can repeat a key."""
        request = self._signer.request(method, key, query)
        request.extensions["timeout"] = http.timeout.as_dict()
        try:
            reply = await http.send(request)
        except httpx.HTTPError as error:
            raise S3Down(f"S3 cannot be reached ({type(error).__name__}). Check that it is up") from None
        if reply.status_code == 404 and key:
            raise FileNotFoundError(key)
        if reply.status_code in (401, 403, 501):
            raise S3Refuses(
                f"S3 will not list or abort incomplete uploads ({reply.status_code}). Allow the keys "
                "s3:ListBucketMultipartUploads, s3:ListMultipartUploadParts and s3:AbortMultipartUpload"
            )
        if not reply.is_success:
            raise S3Down(f"S3 answers {reply.status_code}. Look in its log")
        return reply.content


def _text(element: Element, child: str) -> str:
    return element.findtext(f"{{*}}{child}") or ""
