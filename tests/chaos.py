"""Jobs from many clients, a tenth faulty and a fifth on two devices, while parts are killed, stopped and terminated.

The jobs go in rounds. Each round has one fault, at a seeded point while its jobs are under way, and the next round
begins when all of them have ended. So a job meets at most one fault, and none may end as `worker_lost`, which is the
right answer only after three. The seed fixes the jobs and the plan, not how the processes interleave.
"""

import argparse
import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import redis
import torch
from torch import nn

import gradserve
from tests.cluster import Cluster, eventually, is_running
from tests.worker import faults

LEASE_SECONDS = 3
PATIENCE_SECONDS = 120  # with no answer to any job for so long, those still out are lost
PARTS = "worker", "service", "redis"
# What is done, and to what. A family is a worker with all its processes, which are signalled in a random order.
STRIKES = [
    *(("kill", target) for target in (*PARTS, "family", "zygote")),
    *(("stop", target) for target in (*PARTS, "family", "zygote", "sandboxes")),
    ("terminate", "family"),
]
OWN_CODE_SHARE = 0.05  # of the sound jobs: each has a new sandbox, and the others share a warm one
TWO_DEVICES_SHARE = 0.2
PR_SET_CHILD_SUBREAPER = 36
# The model, the code that it must end with, and the job's limits.
FAULTS = [
    (faults.Segfaults, "crashed", {}),
    (faults.SegfaultsGoingBack, "crashed", {}),
    (faults.Aborts, "crashed", {}),
    (faults.ExitsAtOnce, "crashed", {}),
    (faults.Raises, "model_error", {}),
    (faults.Recurses, "model_error", {}),
    (faults.AllocatesAtOnce, "out_of_memory", {"memory_mib": 1000}),
    (faults.Sleeps, "timeout", {"run_s": 0.1}),
]


@dataclass
class Trial:
    """One job, and what its client saw of it."""

    tag: str
    seed: tuple[int, int]
    model: type = nn.Linear
    code: str | None = None
    limits: dict | None = None
    devices: int = 1
    record: object = None  # as first read after it ended
    gradient: object = None
    mishap: str = "no answer came"

    def numbers(self):
        draw = np.random.default_rng(self.seed)
        weight, bias, x = (draw.standard_normal(shape, dtype=np.float32) for shape in [(2, 4), 2, (3, 4)])
        return weight, bias, x, draw.integers(2, size=3)

    def send(self, client):
        weight, bias, x, y = map(torch.tensor, self.numbers())
        model = nn.Linear(4, 2) if self.model is nn.Linear else self.model()
        model.load_state_dict({"weight": weight, "bias": bias})
        job, fields = (
            ("grad", model, (x, y) if self.devices == 1 else [(x[:2], y[:2]), (x[2:], y[2:])]),
            {"loss": "cross_entropy", "tags": [self.tag], "limits": self.limits or {}, "devices": self.devices},
        )
        try:
            # The two wait in different requests, and a kill may cut either short.
            result = client.run(*job, **fields) if self.seed[1] % 2 else client.submit(*job, **fields).result()
            self.gradient, self.record = result.grad, result.record
        except gradserve.JobError as error:
            self.record = client.job(error.job_id).record

    def is_right(self, gradient):
        """∂L/∂logits = (softmax − one-hot) / n, with no autograd."""
        weight, bias, x, y = self.numbers()
        odds = np.exp(x.astype(np.float64) @ weight.T + bias)
        slope = (odds / odds.sum(1, keepdims=True) - np.eye(2)[y]) / len(y)
        expected = {"weight": slope.T @ x, "bias": slope.sum(0)}
        return gradient.keys() == expected.keys() and all(
            np.allclose(gradient[name].numpy(), expected[name], rtol=1e-4, atol=1e-5) for name in expected
        )


class Clients:
    """Threads with a client each. They are daemons, since one that waits for a lost job waits for ever."""

    def __init__(self, cluster, count):
        self.sent = self.answered = 0
        self._trials, self._answer = SimpleQueue(), threading.Condition()
        for _ in range(count):
            client = cluster.client(retry_for=PATIENCE_SECONDS)
            client.workers()  # the SDK waits only for a service that it has heard from
            threading.Thread(target=self._work, args=[client], daemon=True).start()

    def send(self, trials):
        self.sent += len(trials)
        for trial in trials:
            self._trials.put(trial)

    def wait_for(self, answers):
        with self._answer:
            while self.answered < answers:
                if not self._answer.wait(PATIENCE_SECONDS):
                    return False
        return True

    def _work(self, client):
        while trial := self._trials.get():
            try:
                trial.send(client)
            except Exception as error:
                trial.mishap = repr(error)
            with self._answer:
                self.answered += 1
                self._answer.notify()


class Parts:
    """The three processes, and whatever they leave behind."""

    def __init__(self, cluster):
        # Orphans become our children instead of init's, so that none can go unseen.
        if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
            raise OSError("cannot adopt orphans")
        self._cluster = cluster
        self._live = {"redis": cluster.redis_process, "service": cluster.start_service()}
        self._live["worker"] = cluster.start_worker()
        self.struck, self.died, self.orphans = Counter(), [], []

    def strike(self, action, target, away_seconds, draw):
        self.struck[f"{action} {target}"] += 1
        part, processes = target if target in PARTS else "worker", self._processes(target)
        draw.shuffle(processes)
        if target in ("zygote", "sandboxes"):  # the worker must mend these by itself
            send(processes, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        elif action == "stop":
            send(processes, signal.SIGSTOP)
            time.sleep(away_seconds)
            send(processes, signal.SIGCONT)
        else:
            self._end(part, processes, signal.SIGKILL if action == "kill" else signal.SIGTERM)
            time.sleep(0 if part == "worker" else away_seconds)  # a worker takes seconds to start anyway
            self._live[part] = getattr(self._cluster, f"start_{part}")()

    def _processes(self, target):
        if target in PARTS:
            return [psutil.Process(self._live[target].pid)]
        worker = psutil.Process(self._live["worker"].pid)
        zygotes, descendants = worker.children(), worker.children(recursive=True)
        sandboxes = [process for process in descendants if process not in zygotes]
        return {"family": [worker, *descendants], "zygote": zygotes, "sandboxes": sandboxes}[target]

    def _end(self, part, processes, number):
        process = self._live[part]
        send(processes, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_SECONDS)
        if process.returncode != (0 if number == signal.SIGTERM else -number):
            self.died.append(f"{part} exited with {process.returncode} after {number.name}")
        self._cluster.kill(process)

    def stop(self):
        for part in PARTS:
            self._kill(part)
        self.note_orphans()

    def note_orphans(self):
        with suppress(AssertionError):
            eventually(lambda: not self._adopted())
        for orphan in self._adopted():
            with suppress(psutil.NoSuchProcess):
                self.orphans.append(f"{orphan.pid}: {' '.join(orphan.cmdline())}")
                orphan.kill()

    def _adopted(self):
        parts = {process.pid for process in self._live.values()}
        return [child for child in psutil.Process().children() if child.pid not in parts and is_running(child)]

    def _kill(self, part):
        process = self._live.pop(part)
        if process.poll() is not None:
            self.died.append(f"{part} exited with {process.returncode}")
        self._cluster.kill(process)


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def overhear_endings(url):
    """How often Redis has announced each job's end. This sees a second end even if it came before any client read."""
    endings = Counter()

    def listen():
        while True:
            with suppress(redis.RedisError, OSError), redis.Redis.from_url(url).pubsub() as changes:
                changes.subscribe("gs:changes")
                for message in changes.listen():
                    if message["type"] == "message" and b" " in message["data"]:
                        endings[message["data"].split()[0].decode()] += 1
            time.sleep(0.02)

    threading.Thread(target=listen, daemon=True).start()
    return endings


def plan_trials(seed, count, draw):
    trials = [Trial(f"trial-{number}", (seed, number)) for number in range(count)]
    for trial in draw.sample(trials, int(OWN_CODE_SHARE * count)):
        trial.model = faults.Sound
    for turn, trial in enumerate(draw.sample(trials, count // 10)):
        trial.model, trial.code, trial.limits = FAULTS[turn % len(FAULTS)]
    for trial in draw.sample(trials, int(TWO_DEVICES_SHARE * count)):
        trial.devices = 2
    return trials


def play(trials, strikes, clients, parts, draw):
    for number, strike in enumerate(strikes):
        share = trials[number * len(trials) // len(strikes) : (number + 1) * len(trials) // len(strikes)]
        moment = clients.sent + int(draw.uniform(0.1, 0.7) * len(share))
        # Some outages end within a lease, and some outlast it.
        delay, away = draw.uniform(0, 0.02), draw.choice([0, 0.1, 0.2, 0.5, LEASE_SECONDS + 0.5])
        clients.send(share)
        if strike and clients.wait_for(moment):
            time.sleep(delay)  # or each fault would come just as a job has ended
            unanswered = clients.sent - clients.answered
            print(f"fault {number + 1}: {' '.join(strike)}, with {unanswered} jobs unanswered", flush=True)
            parts.strike(*strike, away, random.Random(draw.random()))
        if not clients.wait_for(clients.sent):
            return
        parts.note_orphans()


def judge(trials, records, endings, client):
    """What went wrong, under each heading."""
    headings = "lost", "accepted twice", "ended twice", "wrong gradient", "wrong code"
    found, by_tag = {heading: [] for heading in headings}, defaultdict(list)
    for record in records:
        by_tag[record.tags[0]].append(record)
    for trial in trials:
        kept = by_tag[trial.tag]
        if len(kept) > 1:
            found["accepted twice"].append(f"{trial.tag}: {[record.id for record in kept]}")
        last = next((record for record in kept if trial.record and record.id == trial.record.id), None)
        if last is None:
            cause = "its record is gone" if trial.record else trial.mishap
            found["lost"].append(f"{trial.tag}: {cause}; the service has {[(it.id, it.status) for it in kept]}")
            continue
        if last.model_dump() != trial.record.model_dump(exclude={"result"}) or endings[last.id] > 1:
            found["ended twice"].append(f"{trial.tag}: {endings[last.id]} ends heard; {trial.record!r}, then {last!r}")
        if (last.error and last.error.code) != trial.code:
            found["wrong code"].append(f"{trial.tag}: {trial.model.__name__} ended with {last.error!r}")
        elif trial.code is None:
            try:  # again, since a stale attempt might have replaced or removed the file
                if not (trial.is_right(trial.gradient or {}) and trial.is_right(client.job(last.id).result(60).grad)):
                    found["wrong gradient"].append(f"{trial.tag}: job {last.id}")
            except gradserve.GradserveError as error:
                found["lost"].append(f"{trial.tag}: {error!r}")
    return found


def run(folder, options):
    draw = random.Random(options.seed)
    trials = plan_trials(options.seed, options.jobs, draw)
    strikes = [STRIKES[-number % len(STRIKES)] for number in range(1, options.faults + 1)]
    draw.shuffle(strikes)
    with (
        Cluster(folder, lease_seconds=LEASE_SECONDS, cpu_slots=2, log_level="warning") as cluster,
        cluster.client() as client,
    ):
        parts, endings = Parts(cluster), overhear_endings(cluster.settings["redis_url"])
        play(trials, strikes or [None], Clients(cluster, options.clients), parts, draw)
        time.sleep(2 * LEASE_SECONDS)  # for any lease or ticket that is left to do its harm
        records = client.jobs(limit=10 * options.jobs)
        found = judge(trials, records, endings, client)
        parts.stop()
    codes = Counter(record.error.code if record.error else record.status for record in records)
    attempts = Counter(record.attempts for record in records)
    for name, counts in [("faults", parts.struck), ("jobs", codes), ("attempts", attempts)]:
        print(f"{name}: " + ", ".join(f"{key}: {count}" for key, count in sorted(counts.items())))
    print(f"ends overheard: {len(endings)} of {len(records)}")
    return found | {"ended wrongly": parts.died, "orphans": parts.orphans}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 0, "jobs": 10_000, "clients": 16, "faults": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if min(options.seed, options.faults) < 0 or options.clients < 1 or options.jobs < max(1, 10 * options.faults):
        parser.error("give at least one client, ten jobs for each fault, and no negative number")
    for name in [name for name in os.environ if name.startswith("GRADSERVE_")]:
        del os.environ[name]
    warnings.filterwarnings("ignore", ".*No live worker")
    torch.set_num_threads(1)

    folder, started = Path(tempfile.mkdtemp(prefix="gradserve-chaos-")), time.monotonic()
    print(f"seed {options.seed}: {options.jobs} jobs, {options.clients} clients, {options.faults} faults, in {folder}")
    found = run(folder, options)
    for heading, cases in found.items():
        print(f"{heading}: {len(cases)}", *cases[:10], sep="\n  ")
    seconds = time.monotonic() - started
    if any(found.values()):
        sys.exit(f"FAILED after {seconds:.0f} s. The logs and the data are kept in {folder}.")
    shutil.rmtree(folder)
    print(f"passed in {seconds:.0f} s")


if __name__ == "__main__":
    main()
