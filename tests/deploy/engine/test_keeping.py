"""Keys, results and queued jobs outlast new containers, an upgrade, and a move to another machine."""

import shutil
from functools import partial

import pytest
import redis

from tests.cluster import eventually
from tests.deploy.engine.checkouts import check_out_release, check_out_working_tree
from tests.deploy.engine.docker import docker, inspect
from tests.deploy.engine.jobs import JobByHttp, KnownJob

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]


JOB_SECONDS = 20  # longer than Docker waits by default, and than `up --build` takes to find its images built


class Belongings:
    """Gives a running deployment something of each kind to lose. Its one slot is left in mid-job, and more wait."""

    def __init__(self, machine):
        self._first_key = machine.first_key()
        self._key, self._revoked = (machine.exec("service", "gradserve", "keys", "create", "ann") for _ in range(2))
        machine.exec("service", "gradserve", "keys", "revoke", self._revoked)
        with machine.client(self._key) as client:
            self._ended = JobByHttp(client, self._key)
            self._record = self._ended.right_record(client)
            self._in_hand = JobByHttp(client, self._key, JOB_SECONDS)
            eventually(lambda: client.job(self._in_hand.id).status == "running")
            self._queued = [JobByHttp(client, self._key) for _ in range(3)]

    def assert_kept_by(self, machine):
        """The old worker has finished the job in hand, and the new one has run those that waited."""
        assert machine.first_key() == self._first_key
        assert machine.get("/v1/jobs", self._first_key).json()["items"] == []
        assert machine.get("/v1/jobs", self._revoked).status_code == 401
        with machine.client(self._key) as client:
            assert self._ended.right_record(client).ended_at == self._record.ended_at
            in_hand, *queued = (job.right_record(client) for job in [self._in_hand, *self._queued])
            KnownJob(client).right_record(client)
        assert [record.attempts for record in [in_hand, *queued]] == [1, 1, 1, 1]
        assert in_hand.ended_at < machine.life_of("worker") < min(record.started_at for record in queued)


@pytest.fixture
def machine(new_machine):
    with new_machine() as machine:
        machine.compose("up", "--build", "--wait")
        yield machine


def test_down_and_up(machine):
    belongings = Belongings(machine)
    machine.compose("down")
    machine.compose("up", "--wait")
    belongings.assert_kept_by(machine)


def test_a_chosen_password_and_key(machine):
    belongings = Belongings(machine)
    password = 'a "chosen" \\ p@ss/#$word'
    machine.set(GRADSERVE_REDIS_PASSWORD=password, GRADSERVE_API_KEYS="bob:a-key-of-his-own")
    machine.compose("up", "--wait")
    with redis.Redis(machine.address_of("redis"), password=password) as connection:
        assert connection.ping()
    belongings.assert_kept_by(machine)
    assert machine.get("/v1/jobs", "a-key-of-his-own").json()["items"] == []


def test_each_health_check_fails_without_its_part(machine):
    def complaint_of(service):
        _, *check = inspect(machine.container(service))["Config"]["Healthcheck"]["Test"]
        with pytest.raises(AssertionError) as caught:
            machine.compose("run", "--rm", "--no-deps", service, *(["sh", "-c"] if service == "redis" else []), *check)
        return str(caught.value)

    assert "has announced itself" in complaint_of("worker")
    assert "The service does not answer" in complaint_of("service")
    assert "Connection refused" in complaint_of("redis")


def test_an_upgrade_from_the_release(new_machine, base_images):
    with new_machine(partial(check_out_release, **base_images._asdict())) as machine:
        machine.build()
        machine.compose("up", "--build", "--wait")
        old_images = {inspect(machine.container(service))["Image"] for service in ("service", "worker")}
        for number, image in enumerate(old_images):  # so that they can be found and removed after losing their names
            docker("tag", image, f"{machine.project}-old-{number}")
        check_out_working_tree(machine.folder)
        machine.build()
        belongings = Belongings(machine)

        machine.compose("up", "--build", "--wait")
        assert not old_images & {inspect(machine.container(service))["Image"] for service in ("service", "worker")}
        belongings.assert_kept_by(machine)


def test_a_backup_is_restored_on_another_machine(machine, new_machine):
    belongings = Belongings(machine)
    machine.shell(machine.commands_in("docs/how-to/deploy.md", "> gradserve.tar"))
    with machine.client() as client:
        KnownJob(client).right_record(client)  # the backup does not have this one
    archive = machine.folder / "gradserve.tar"
    assert archive.stat().st_mode & 0o777 == 0o600

    with new_machine() as other:
        shutil.copy(archive, other.folder)
        other.shell(other.commands_in("docs/how-to/deploy.md", "< gradserve.tar"))
        belongings.assert_kept_by(other)
