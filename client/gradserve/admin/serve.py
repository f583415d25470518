"""Redis, the service and a worker on one machine, each started again if it dies or freezes."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import httpx
import structlog
from pydantic import SecretStr

from gradserve.admin import CannotStart
from gradserve.admin.children import Child, adopt_orphans, reap
from gradserve.admin.data_folder import DataFolder
from gradserve.admin.expecting import Expectation
from gradserve.admin.redis import EmbeddedRedis, socket_folder
from gradserve_common.listening import listen
from gradserve_common.liveness import STOP_SIGNALS, StopRequests
from gradserve_common.logs import configure_logging
from gradserve_common.settings import MISCONFIGURED, Misconfigured, Settings, load_settings

TICK_SECONDS = 0.05
RESTART_SECONDS = 0.5
START_SECONDS = 180
REDIS_SECONDS = 15
MAX_TURN_SECONDS = 3  # of waiting to be ready: a longer one was suspended
PYTHON = (sys.executable, "-P", "-m")


def serve(
    on_ready: Callable[[str, str | None], None], keep_going: Callable[[], bool] = lambda: True, *, own_key: bool = False
) -> None:
    """Run until a signal, which lets the jobs in hand finish, or until `keep_going` is false, which does not.

    `on_ready` is given the address and, with `own_key`, a key that works there if one is needed.
    """
    try:
        settings = load_settings()
        configure_logging(settings)
        with ExitStack() as stack:
            machine = Machine(keep_going)
            try:
                machine.start_storage(settings, stack)
                listener = stack.enter_context(listen(settings, lambda: _has_keys(settings)))
                machine.start_worker()
                key = machine.find_key(settings) if own_key else None
                assert settings.redis_url is not None
                with closing(Expectation(settings.redis_url.get_secret_value())) as expectation:
                    expectation.renew()
                    url = machine.start_service(settings, listener)
                    is_ready = machine.wait_until_ready(url, expectation)
                if is_ready:
                    on_ready(url, key)
                machine.supervise()
            finally:
                machine.stop()
    except Misconfigured as error:
        raise CannotStart(str(error)) from None


def _has_keys(settings: Settings) -> bool:
    # Importing the store takes long enough that the worker should not wait for it without need.
    from gradserve_common.store.access.keys import keys_at_start

    return keys_at_start(settings).closed


class Machine:
    def __init__(self, keep_going: Callable[[], bool]) -> None:
        self._keep_going = keep_going
        self._children: dict[str, Child] = {}
        self._environment = dict(os.environ)
        self._stops = StopRequests()
        adopt_orphans()
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda heard, _: self._stops.hear(heard))

    def start_storage(self, settings: Settings, stack: ExitStack) -> None:
        folder = DataFolder(settings.data_dir)
        if settings.blob_url is None or settings.redis_url is None:
            folder.make()
        self._environment["GRADSERVE_BLOB_URL"] = settings.blob_url or str(folder.blobs)
        if settings.redis_url is None:
            if folder.take(stack):
                raise folder.in_use()
            url = self._start_redis(EmbeddedRedis(folder.redis, stack.enter_context(socket_folder())))
            self._environment["GRADSERVE_REDIS_URL"], settings.redis_url = url, SecretStr(url)
            self._environment.pop("GRADSERVE_REDIS_PASSWORD_FILE", None)  # which is some other Redis's
            folder.leave_address(url)
            stack.callback(folder.remove_address)

    def start_worker(self) -> None:
        self._add(Child("worker", [*PYTHON, "gradserve_worker"], self._environment))

    def find_key(self, settings: Settings) -> str | None:
        """The user's own, or a seed, or else a new seed of the keyless tenant, which ends with this service."""
        from gradserve_common.store.access.keys import KEYLESS_TENANT, keys_at_start, new_secret

        keys = keys_at_start(settings)
        if not keys.closed:
            return None
        for key in (os.environ.get("GRADSERVE_API_KEY", "").strip(), *settings.tenants_by_key):
            if keys.tenant_of(key):
                return key
        key = new_secret()
        seeds = self._environment.get("GRADSERVE_API_KEYS", "").strip(", ")
        self._environment["GRADSERVE_API_KEYS"] = f"{KEYLESS_TENANT}:{key},{seeds}"
        return key

    def start_service(self, settings: Settings, listener: socket.socket) -> str:
        descriptor = listener.fileno()
        self._add(Child("service", [*PYTHON, "gradserve_service", str(descriptor)], self._environment, [descriptor]))
        host = f"[{settings.local_host}]" if ":" in settings.local_host else settings.local_host
        return f"http://{host}:{listener.getsockname()[1]}"

    def wait_until_ready(self, url: str, expectation: Expectation) -> bool:
        """False if told to stop first."""
        waited_s, reason, details = 0.0, "It does not answer.", {}
        with httpx.Client(trust_env=False, timeout=1) as http:
            while self._wanted():
                began = time.monotonic()
                expectation.renew()
                for child in self._children.values():
                    if child.process.poll() is not None:
                        raise CannotStart(f"The {child.name} could not start. It has printed why.")
                    if self._mend_if_frozen(child):
                        child.start()
                try:
                    answer = http.get(f"{url}/readyz")
                    if answer.is_success:
                        return True
                    reason, details = answer.json()["detail"], answer.json()["details"]
                except httpx.TransportError:
                    pass
                # A worker that keeps away from several tenants' jobs has said why. Others may come to take them.
                if details.get("unconfined"):
                    return True
                foreign_redis_is_away = details.get("part") == "redis" and "Redis" not in self._children
                if waited_s > (REDIS_SECONDS if foreign_redis_is_away else START_SECONDS):
                    is_silent = foreign_redis_is_away and details.get("is_silent")
                    advice = "Nothing answers at GRADSERVE_REDIS_URL." if is_silent else reason
                    raise CannotStart(f"The service did not become ready. {advice}")
                time.sleep(TICK_SECONDS)
                waited_s += min(time.monotonic() - began, MAX_TURN_SECONDS)
        return False

    def supervise(self) -> None:
        while self._wanted():
            reap(list(self._children.values()))
            for child in self._children.values():
                if child.process.returncode == MISCONFIGURED:
                    raise CannotStart(f"The {child.name} cannot go on. It has printed why.")
                self._keep_running(child, self._wanted)
            time.sleep(TICK_SECONDS)

    def stop(self) -> None:
        if worker := self._children.get("worker"):
            worker.process.send_signal(signal.SIGUSR1)
            worker.process.send_signal(signal.SIGCONT)

            def is_draining() -> bool:
                is_patient = bool(self._stops) and not self._stops.is_urgent and self._keep_going()
                return is_patient and worker.process.poll() is None

            while is_draining() and not self._mend_if_frozen(worker):
                # A signal to all our processes has ended these, but the jobs in hand have still to be recorded.
                for child in self._children.values():
                    if child is not worker and child.process.poll() != MISCONFIGURED:
                        self._keep_running(child, is_draining)
                time.sleep(TICK_SECONDS)
            worker.stop(grace=0)  # a job that it had is queued again when its lease lapses
        for child in reversed(self._children.values()):
            child.stop(grace=30)
        deadline = time.monotonic() + 30
        while reap([]) and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 5)

    def _keep_running(self, child: Child, wanted: Callable[[], bool]) -> None:
        if child.process.returncode is not None or self._mend_if_frozen(child):
            time.sleep(RESTART_SECONDS)
            if wanted():
                structlog.get_logger().warning("starting again", part=child.name, status=child.process.returncode)
                child.start()

    def _mend_if_frozen(self, child: Child) -> bool:
        """Whether it has been ended, to be replaced."""
        if not child.is_frozen():
            return False
        if child.name == "Redis" and not child.is_hung():  # a new one would have to read all its data
            structlog.get_logger().warning("waking a process that was stopped", part=child.name)
            child.wake()
            return False
        structlog.get_logger().warning("killing a part that is frozen", part=child.name)
        child.stop(grace=0)
        return child.process.returncode is not None  # never two of Redis on one folder

    def _start_redis(self, redis: EmbeddedRedis) -> str:
        redis.wait_until_ready(self._add(redis.child()), self._wanted)
        return redis.url

    def _add(self, child: Child) -> Child:
        self._children[child.name] = child.start()
        return child

    def _wanted(self) -> bool:
        return not self._stops and self._keep_going()
