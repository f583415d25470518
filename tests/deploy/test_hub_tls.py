"""What the first start makes for docker-compose.hub.yml, given to a real Redis and to a worker's connections."""

import asyncio
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest

from gradserve.admin.first_start import main
from gradserve.admin.health import worker_fault
from gradserve_common.settings import Misconfigured, Settings
from gradserve_common.store import open_store
from gradserve_common.store.database import Database, check_certificates
from gradserve_common.store.errors import DatabaseDown, DatabaseUntrusted
from tests.cluster import eventually, free_port

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs `openssl` on PATH")


class Hub:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        for name in ("redis", "keys"):
            (folder / name).mkdir(parents=True)

    def first_start(self, publish="127.0.0.1:{}", hosts="", password=""):
        """The URL for workers."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"PUBLISH": publish.format(self.port), "HOSTS": hosts, "PASSWORD": password}.items():
                patch.setenv(f"GRADSERVE_REDIS_{name}", value)
            main([str(self.folder / "redis"), str(self.folder / "keys")])
        return (self.folder / "redis/worker.env").read_text().strip().removeprefix("GRADSERVE_REDIS_URL=")

    @contextmanager
    def serving(self):
        if not shutil.which("redis-server"):
            pytest.skip("needs `redis-server` on PATH")
        options = ["--bind", "127.0.0.1", "--port", "0", "--tls-port", str(self.port), "--save", ""]
        with subprocess.Popen(["redis-server", self.folder / "redis/redis.conf", *options], cwd=self.folder) as server:
            try:
                eventually(self._is_listening)
                yield
            finally:
                server.kill()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path / "hub")


def ask(url):
    async def run():
        async with Database(url) as database:
            return await database.run("session_read", "absent")

    return asyncio.run(run())


def test_one_line_is_all_that_a_worker_needs(hub, tmp_path):
    settings = Settings(redis_url=hub.first_start(password='a "p@ss/#$word'), blob_url=str(tmp_path / "blobs"))
    assert not set(" \"'#$") & set(settings.redis_url.get_secret_value())  # which .env would read otherwise

    async def live_slots():
        async with open_store(settings) as store:
            return await store.workers.live()

    with hub.serving():
        assert asyncio.run(live_slots()) == []
        assert "has announced itself" in worker_fault(settings)


def test_the_line_outlasts_later_starts_and_further_names(hub):
    url = hub.first_start()
    assert hub.first_start() == url
    named = hub.first_start(hosts="localhost, fd00::1")
    assert urlsplit(named).hostname == "localhost"
    with hub.serving():
        assert (ask(url), ask(named)) == (None, None)


def test_the_certificate_passes_the_strict_checks_of_later_pythons(hub):
    url = hub.first_start(publish="[fd00::1]:{}")
    assert (urlsplit(url).hostname, urlsplit(url).port) == ("fd00::1", hub.port)
    context = ssl.create_default_context(cadata=parse_qs(urlsplit(url).query)["ssl_ca_data"][0])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with hub.serving(), socket.create_connection(("127.0.0.1", hub.port)) as plain:
        context.wrap_socket(plain, server_hostname="fd00::1").close()


def test_a_wrong_line_says_what_to_do(hub, tmp_path):
    url, others = hub.first_start(), Hub(tmp_path / "other").first_start()
    address = url.partition("?")[0]
    with hub.serving():
        with pytest.raises(DatabaseDown, match=r"speaks TLS.*worker\.env"):
            ask(address.replace("rediss", "redis"))
        with pytest.raises(DatabaseUntrusted, match=r"worker\.env again"):
            ask(f"{address}?{urlsplit(others).query}")
        with pytest.raises(DatabaseUntrusted, match=r"another host.*GRADSERVE_REDIS_HOSTS"):
            ask(url.replace("127.0.0.1", "localhost"))
    with pytest.raises(Misconfigured, match="Copy the line again"):
        check_certificates(url[:-100])


def test_no_key_is_in_the_line_and_the_authoritys_is_kept_from_workers(hub):
    assert "PRIVATE" not in hub.first_start()
    authority = hub.folder / "keys/authority.pem"
    key = authority.read_text().splitlines()[2]
    assert not any(key in path.read_text() for path in (hub.folder / "redis").iterdir())
    assert [path.stat().st_mode & 0o777 for path in (authority, hub.folder / "redis/server.pem")] == [0o600, 0o640]


@pytest.mark.parametrize(
    ("publish", "hosts", "words"),
    [
        ("0.0.0.0:{}", "", "Set GRADSERVE_REDIS_HOSTS"),
        ("{}", "", "Set GRADSERVE_REDIS_HOSTS"),
        ("127.0.0.1:", "", "has no port"),
        ("{}", "hub.test:6379", "with no port"),
    ],
)
def test_an_address_that_no_certificate_can_name_is_refused(hub, publish, hosts, words):
    with pytest.raises(SystemExit, match=words):
        hub.first_start(publish, hosts)


def test_an_image_without_openssl_is_named(hub, monkeypatch):
    monkeypatch.setenv("PATH", str(hub.folder))
    with pytest.raises(SystemExit, match="no `openssl`"):
        hub.first_start()
