"""The hub, S3 and two workers, each on its own network. They meet only at published ports, as machines do."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster import eventually, free_port
from tests.deploy.engine.bucket import serve_bucket
from tests.deploy.engine.docker import docker
from tests.deploy.engine.jobs import KnownJob

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]

LEASE_SECONDS = 6
JOB_SECONDS = 10  # long enough to harm a worker in mid-job


class Team:
    """A tenant of its own, so that all the jobs and counters that it sees are one test's."""

    def __init__(self, hub, workers, bucket, tenant):
        self.hub, self.workers, self._bucket = hub, workers, bucket
        self._key = hub.exec("service", "gradserve", "keys", "create", tenant)
        self.client = hub.client(self._key)
        self._jobs = []

    def submit(self, seconds=0):
        self._jobs.append(job := KnownJob(self.client, seconds))
        return job

    def occupy_both_workers(self):
        """The job that each is running. More wait behind them."""
        eventually(lambda: [slot.fault for slot in self.client.workers()] == [None, None], within=90)
        jobs = {job.id: job for job in [self.submit(JOB_SECONDS) for _ in self.workers]}
        eventually(lambda: all(self.client.job(job_id).status == "running" for job_id in jobs))
        held = [eventually(lambda w=worker: jobs.keys() & set(logged(w, "job started"))) for worker in self.workers]
        for _ in range(3):
            self.submit()
        return [jobs[job_id] for (job_id,) in held]

    def assert_each_job_is_recorded_once(self):
        once_each = Counter(job.id for job in self._jobs)
        for job in self._jobs:
            job.right_record(self.client)
        assert Counter(record.id for record in self.client.jobs(limit=10_000)) == once_each
        assert self._counted("accepted") == self._counted("ended") == len(self._jobs)

        def times_named_in(texts):
            return Counter(job_id for text in texts for job_id in once_each if job_id in text)

        eventually(lambda: times_named_in(path for path in self._bucket.paths() if "result" in path) == once_each)
        ended = times_named_in(job_id for worker in self.workers for job_id in logged(worker, "job ended"))
        assert ended == once_each

    def _counted(self, what):
        families = text_string_to_metric_families(self.hub.get("/metrics", self._key).text)
        (family,) = (family for family in families if family.name == f"gradserve_jobs_{what}")
        return sum(sample.value for sample in family.samples)


def logged(worker, event):
    """The jobs of which a worker has logged this."""
    return [line["job_id"] for line in worker.events("worker") if line["event"] == event]


@pytest.fixture(scope="module")
def machines(new_machine, base_images, tmp_path_factory):
    with ExitStack() as stack:
        bucket = stack.enter_context(serve_bucket(base_images.python_image, tmp_path_factory.mktemp("bucket")))
        shared = bucket.variables | {"GRADSERVE_LEASE_SECONDS": LEASE_SECONDS, "GRADSERVE_THREADS": 1}
        files = "docker-compose.yml:docker-compose.s3.yml:docker-compose.hub.yml"
        address = f"{bucket.host}:{free_port()}"
        hub = stack.enter_context(new_machine(COMPOSE_FILE=files, GRADSERVE_REDIS_PUBLISH=address, **shared))
        hub.compose("up", "--build", "--wait")
        with hub.client() as client:  # the hub's own worker can use the bucket, and then leaves the jobs to the others
            KnownJob(client).right_record(client)
        hub.compose("rm", "--stop", "--force", "--volumes", "worker")

        name, _, url = hub.shell(hub.commands_in("docs/how-to/several-machines.md", "worker.env")).partition("=")
        shared |= {"COMPOSE_FILE": "docker-compose.worker.yml", name: url}
        workers = [stack.enter_context(new_machine(**shared)) for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda worker: worker.compose("up", "--build", "--wait"), workers))
        yield hub, workers, bucket


@pytest.fixture
def team(machines):
    team = Team(*machines, tenant=f"team-{os.urandom(4).hex()}")
    with team.client:
        yield team


def test_the_blobs_are_in_the_bucket_and_the_workers_caches_alone(team):
    team.occupy_both_workers()
    team.assert_each_job_is_recorded_once()
    assert team.hub.exec("service", "find", "/blobs", "-type", "f") == ""
    for worker in team.workers:
        assert worker.exec("worker", "find", "/cache", "-type", "f", "-size", "+300k")


def test_redis_publishes_only_tls(machines):
    hub, _, _ = machines
    (published,) = docker("port", hub.container("redis")).splitlines()
    host, port = published.split()[-1].split(":")
    with redis.Redis(host, int(port), retry=None) as plain, pytest.raises(redis.ConnectionError) as caught:
        plain.ping()
    assert not isinstance(caught.value, redis.AuthenticationError)
    with redis.Redis.from_url(hub.exec("service", "cat", "/secrets/redis/worker.env").partition("=")[2]) as encrypted:
        assert encrypted.config_get("save") == {"save": ""}


def test_a_worker_is_cut_off_and_comes_back(team):
    job, _ = team.occupy_both_workers()
    victim = team.workers[0]
    life, cable = victim.life_of("worker"), (f"{victim.project}_default", victim.container("worker"))
    docker("network", "disconnect", *cable)
    try:
        record = job.right_record(team.client)
    finally:
        docker("network", "connect", *cable)
    assert record.attempts == 2

    eventually(lambda: job.id in logged(victim, "attempt abandoned"), within=120)
    assert job.right_record(team.client) == record
    team.occupy_both_workers()
    team.assert_each_job_is_recorded_once()
    assert victim.life_of("worker") == life


def test_a_worker_is_killed(team):
    job, other_job = team.occupy_both_workers()
    team.workers[0].compose("kill", "worker")
    try:
        assert [job.right_record(team.client).attempts, other_job.right_record(team.client).attempts] == [2, 1]
    finally:
        team.workers[0].compose("start", "worker")
    team.occupy_both_workers()
    team.assert_each_job_is_recorded_once()


def restart(hub):
    hub.compose("restart", "redis")


def crash(hub):
    """Not by `docker kill`, after which Docker would not start it again."""
    with redis.Redis(hub.address_of("redis"), password=hub.redis_password()) as connection:
        process_id = connection.info()["process_id"]
    life = hub.life_of("redis")
    docker("exec", "--detach", hub.container("redis"), "sh", "-c", f"kill -9 {process_id}")
    eventually(lambda: hub.life_of("redis") != life)


@pytest.mark.parametrize("mishap", [restart, crash])
def test_redis_starts_again(team, mishap):
    lives = [worker.life_of("worker") for worker in team.workers]
    held = team.occupy_both_workers()
    with ThreadPoolExecutor() as pool:
        outage = pool.submit(mishap, team.hub)
        while not outage.done():
            team.submit()
        outage.result()
    assert all(job.right_record(team.client).ended_at > team.hub.life_of("redis") for job in held)
    team.assert_each_job_is_recorded_once()
    team.occupy_both_workers()
    team.assert_each_job_is_recorded_once()
    assert [worker.life_of("worker") for worker in team.workers] == lives
