"""A private authority, and the certificates that it gives Redis. `openssl` makes both."""

import ipaddress
import subprocess
from collections.abc import Sequence
from pathlib import Path

DAYS = 36_500  # nothing would be there to renew them in time
CERTIFICATE = "-----BEGIN CERTIFICATE-----"


class CannotCertify(Exception):
    """The message says why."""


def new_authority() -> str:
    """Its key and its certificate, in PEM."""
    return _issue("gradserve authority", ["basicConstraints=critical,CA:true", "keyUsage=critical,keyCertSign"])


def new_server(authority: Path, hosts: Sequence[str]) -> str:
    """The key and the certificate of a server with these names or addresses, in PEM."""
    extensions = [
        "basicConstraints=critical,CA:false",
        "keyUsage=critical,digitalSignature",
        "extendedKeyUsage=serverAuth",
        "subjectAltName=" + ",".join(map(_alternative_name, hosts)),
    ]
    return _issue("gradserve Redis", extensions, "-CA", str(authority), "-CAkey", str(authority))


def without_key(pem: str) -> str:
    return pem[pem.index(CERTIFICATE) :]


def _alternative_name(host: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"


def _issue(name: str, extensions: Sequence[str], *signer: str) -> str:
    command = ["openssl", "req", "-x509", "-config", "/dev/null", "-subj", f"/CN={name}", "-days", str(DAYS), *signer]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", "-"]
    for extension in [*extensions, "subjectKeyIdentifier=hash"]:
        command += ["-addext", extension]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        raise CannotCertify("there is no `openssl` on PATH") from None
    if done.returncode:
        raise CannotCertify(f"`openssl` says: {done.stderr.strip()}")
    return done.stdout.strip()
