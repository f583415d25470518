"""Signed requests to S3 (Signature Version 4), for the few that obstore cannot make."""

import hashlib
import hmac
import os
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx
import obstore
from obstore.store import S3Store

NO_BODY = hashlib.sha256().hexdigest()


def has_own_keys() -> bool:
    """obstore does not give out those of a machine's role."""
    return bool(os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY"))


class Signer:
    def __init__(self, store: S3Store) -> None:
        """Takes the address and the region from a URL of obstore's, so that the two cannot disagree."""
        self.prefix = f"{store.prefix}/" if store.prefix else ""
        sample = urlsplit(obstore.sign(store, "GET", "sample", timedelta(seconds=1)))
        self._origin = f"{sample.scheme}://{sample.netloc}"
        self._bucket_path = unquote(sample.path).removesuffix(f"/{self.prefix}sample")
        self._region = parse_qs(sample.query)["X-Amz-Credential"][0].split("/")[-3]

    def request(self, method: str, key: str, query: Mapping[str, str]) -> httpx.Request:
        """`key` is a whole name in the bucket, or empty for the bucket itself."""
        path = quote(f"{self._bucket_path}/{key}" if key else self._bucket_path or "/")
        search = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
        url, moment = httpx.URL(f"{self._origin}{path}?{search}"), f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        headers = {"host": url.netloc.decode(), "x-amz-content-sha256": NO_BODY, "x-amz-date": moment}  # in order
        if token := os.environ.get("AWS_SESSION_TOKEN"):
            headers["x-amz-security-token"] = token
        names, lines = ";".join(headers), "".join(f"{name}:{value}\n" for name, value in headers.items())
        canonical = "\n".join([method, path, search, lines, names, NO_BODY])
        scope = f"{moment[:8]}/{self._region}/s3/aws4_request"
        statement = "\n".join(["AWS4-HMAC-SHA256", moment, scope, hashlib.sha256(canonical.encode()).hexdigest()])
        signature = f"AWS4{os.environ['AWS_SECRET_ACCESS_KEY']}".encode()
        for text in (*scope.split("/"), statement):
            signature = hmac.digest(signature, text.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={os.environ['AWS_ACCESS_KEY_ID']}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        return httpx.Request(method, url, headers=headers)
