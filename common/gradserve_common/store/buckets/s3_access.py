"""How S3 is reached, from the `AWS_*` variables, and what its errors mean."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store

from gradserve_common.settings import Misconfigured
from gradserve_common.store.errors import BucketDown, BucketFull

if TYPE_CHECKING:
    from obstore.store import ClientConfig

ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
IN_HEADERS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
CAUSES = {
    "timed out|TimedOut": "it does not answer in time",
    "ConnectionRefused": "it refuses the connection",
    "dns error": "its name does not resolve",
}


class S3Down(BucketDown):
    """Its text names no address and no key, so it may be shown to anyone."""


class S3Refuses(S3Down):
    """The settings are wrong, and waiting is unlikely to help."""


def connect(url: str, *, silence_seconds: float, retry_seconds: float, retries: int) -> S3Store:
    """Sends nothing yet. A request fails once S3 has said nothing for `silence_seconds`."""
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#]*)?", url, re.ASCII):
        raise Misconfigured(
            "GRADSERVE_BLOB_URL must be s3://BUCKET/PREFIX. The endpoint and keys go in AWS_* variables."
        )
    options = _client_options()
    options["read_timeout"] = timedelta(seconds=silence_seconds)
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    try:
        return S3Store(
            bucket,
            prefix=prefix.strip("/") or None,
            disable_bulk_delete=True,  # which not every server has
            client_options=options,
            retry_config={
                "max_retries": retries,
                "retry_timeout": timedelta(seconds=retry_seconds),
                "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
            },
        )
    except (BaseError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise Misconfigured(f"GRADSERVE_BLOB_URL and the AWS_* variables cannot be used: {cause}") from None


def _client_options() -> "ClientConfig":
    for name in [name for name, value in os.environ.items() if name.startswith("AWS_") and not value]:
        del os.environ[name]  # obstore would take an empty one, as compose passes on, at its word
    for name in IN_HEADERS:
        if not re.fullmatch(r"[ -~]*", os.environ.get(name, "")):
            raise Misconfigured(f"{name} has a line break, or a character that is not ASCII. Remove it.")
    options: ClientConfig = {"timeout": timedelta(days=1)}
    if name := next((name for name in ENDPOINTS if name in os.environ), ""):
        if not _is_endpoint(os.environ[name]):
            raise Misconfigured(f"{name} must be https://HOST[:PORT] or http://HOST[:PORT], with no keys in it.")
        options["allow_http"] = os.environ[name].startswith("http://")
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise Misconfigured(f"AWS_CA_BUNDLE: cannot read {bundle}: {error.strerror}.") from None
    return options


def _is_endpoint(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", text, re.ASCII)) and urlsplit(text).port != 0
    except ValueError:
        return False


@contextmanager
def s3_errors() -> Iterator[None]:
    """Neither quotes nor chains obstore's error: S3's answer to a bad signature repeats the key's id and the token."""
    try:
        yield
    except (BaseError, OSError) as error:
        raise _meaning(error) from None


def _meaning(error: Exception) -> Exception:
    text = str(error)
    status, code = _find(r"status code: (\d{3})", text), _find(r"<Code>([\w.]{1,64})</Code>", text)
    said = f"{status} {code}".strip()
    if code == "NoSuchBucket":
        return S3Refuses(f"S3 has no such bucket ({said}). Create it, or correct GRADSERVE_BLOB_URL")
    if isinstance(error, FileNotFoundError):
        if code == "NoSuchKey" or "performing GET" not in text:
            return FileNotFoundError()
        return S3Refuses(f"What answers is not S3 ({said}). Check AWS_ENDPOINT_URL")
    if re.search(r"/latest/(api/token|meta-data)", text):
        return S3Refuses("There are no keys for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if code in WRONG_REGION or "redirect without LOCATION" in text:
        return S3Refuses("S3 has the bucket in another region. Set AWS_REGION")
    if code == "RequestTimeTooSkewed":
        return S3Refuses(f"S3 finds this machine's clock wrong ({said}). Set it")
    if status == "507" or "Quota" in code or "StorageFull" in code:
        return BucketFull(f"S3 has no room ({said})")
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken"):
        return S3Refuses(
            f"S3 refuses the keys ({said}). Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "and that they may list, read, write and delete in the bucket"
        )
    if status:
        return S3Down(f"S3 answers {said}. Look in its log")
    if "InvalidCertificate" in text:
        return S3Refuses(
            "S3's certificate is not trusted. Check its name and dates; give a private CA in AWS_CA_BUNDLE"
        )
    cause = next((words for sign, words in CAUSES.items() if re.search(sign, text)), "the connection failed")
    return S3Down(f"S3 cannot be reached: {cause}. Check that it is up, and AWS_ENDPOINT_URL")


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
