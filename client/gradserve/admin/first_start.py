"""Makes a deployment's secrets, once: `python -m gradserve.admin.first_start REDIS_FOLDER KEYS_FOLDER`.

They have a folder each, so that a worker can be given Redis's password and not the key, nor the authority's.
"""

import fcntl
import ipaddress
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pydantic import ByteSize, TypeAdapter, ValidationError

from gradserve.admin.certificates import CannotCertify, new_authority, new_server, without_key

FIRST_TENANT = "owner"
OWNER, OWNER_AND_GROUP = 0o600, 0o640  # Redis runs as another user, in our group
TLS_PORT = 6380  # in the container, where docker-compose.hub.yml expects it
HOST_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)


class Hub(NamedTuple):
    """Where other machines reach Redis, and the file of the authority that vouches for it."""

    hosts: list[str]
    port: int
    authority: Path


def find_hub(published: str, names: str, keys_folder: Path) -> Hub:
    address, _, port = published.rpartition(":")
    if not port.isdecimal() or not int(port):
        sys.exit(f"GRADSERVE_REDIS_PUBLISH is {published!r}, which has no port. Set it to ADDRESS:6379.")
    given = [host.strip("[]") for host in [*names.replace(",", " ").split(), address]]
    if not (hosts := [host for host in given if _names_one_machine(host)]):
        sys.exit(
            f"GRADSERVE_REDIS_PUBLISH is {published!r}, which gives Redis's certificate no address. "
            "Set GRADSERVE_REDIS_HOSTS to the name or address by which the other machines reach this one."
        )
    return Hub(hosts, int(port), keys_folder / "authority.pem")


def _names_one_machine(host: str) -> bool:
    with suppress(ValueError):
        return not ipaddress.ip_address(host).is_unspecified
    if host and not HOST_NAME.fullmatch(host):
        sys.exit(f"{host!r} is no host name or address. Give GRADSERVE_REDIS_HOSTS only those, with no port.")
    return bool(host)


def prepare_redis(folder: Path, chosen_password: str | None, hub: Hub | None = None, memory: str | None = None) -> None:
    with _locked(folder):
        password = chosen_password or _read(folder / "password") or secrets.token_hex(24)
        if password != password.strip():
            sys.exit("GRADSERVE_REDIS_PASSWORD starts or ends with white space. Remove that.")
        escaped = "".join(f"\\x{byte:02x}" for byte in password.encode())
        _write(folder / "password", password, OWNER_AND_GROUP)
        encryption = _prepare_tls(folder, password, hub) if hub else []
        lines = [f'requirepass "{escaped}"', *encryption, *_memory_bound(memory)]
        _write(folder / "redis.conf", "\n".join(lines), OWNER_AND_GROUP)


def _prepare_tls(folder: Path, password: str, hub: Hub) -> list[str]:
    """Redis's lines of configuration. Workers trust the authority, which stays, so the certificate can be made anew."""
    if not _read(hub.authority):
        with _locked(hub.authority.parent):
            _write(hub.authority, new_authority(), OWNER)
    _write(server := folder.absolute() / "server.pem", new_server(hub.authority, hub.hosts), OWNER_AND_GROUP)
    host = f"[{hub.hosts[0]}]" if ":" in hub.hosts[0] else hub.hosts[0]
    trusted = quote(without_key(_read(hub.authority)), safe="")
    url = f"rediss://:{quote(password, safe='')}@{host}:{hub.port}/0?ssl_ca_data={trusted}"
    _write(folder / "worker.env", f"GRADSERVE_REDIS_URL={url}", OWNER)
    return [f"tls-port {TLS_PORT}", f'tls-cert-file "{server}"', f'tls-key-file "{server}"', "tls-auth-clients no"]


def _memory_bound(container_limit: str | None) -> list[str]:
    """The service takes no new job at 80% of this. That leaves half of the container for rewriting Redis's log."""
    try:
        limit = TypeAdapter(ByteSize).validate_python(container_limit or 0)
    except ValidationError:
        sys.exit(f"GRADSERVE_REDIS_MEMORY is {container_limit!r}. Give a size such as 4g.")
    return [f"maxmemory {int(0.625 * limit)}"] if limit else []


def prepare_key(folder: Path) -> None:
    with _locked(folder):
        if not _read(path := folder / "first"):
            _write(path, f"{FIRST_TENANT}:{secrets.token_hex(24)}", OWNER)
            print(f"Made the first key. To read it: docker compose exec service cut -d: -f2 {path}")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip() if path.exists() else ""


def _write(path: Path, line: str, mode: int) -> None:
    """Whole or not at all, and never open to others on the way."""
    if _read(path) == line:
        return
    draft = path.with_name(f".{path.name}.draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, OWNER), "w", encoding="utf-8") as file:
        os.fchmod(file.fileno(), mode)
        print(line, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        sys.exit(__doc__)
    redis_folder, keys_folder = map(Path, arguments)
    published = os.environ.get("GRADSERVE_REDIS_PUBLISH")
    hub = find_hub(published, os.environ.get("GRADSERVE_REDIS_HOSTS", ""), keys_folder) if published else None
    try:
        password, memory = os.environ.get("GRADSERVE_REDIS_PASSWORD"), os.environ.get("GRADSERVE_REDIS_MEMORY")
        prepare_redis(redis_folder, password, hub, memory)
        prepare_key(keys_folder)
    except CannotCertify as error:
        sys.exit(f"Cannot make Redis's certificate: {error}. GRADSERVE_PYTHON_IMAGE needs OpenSSL 3 or later.")
    except OSError as error:
        sys.exit(f"Cannot store the secrets: {error}. User {os.getuid()} needs to write in {' and '.join(arguments)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
