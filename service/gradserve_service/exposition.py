"""The store's figures as Prometheus's metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.settings import MIB
from gradserve_common.store.queue.metrics import Depth, Figures

SECONDS = [float(f"{step}e{power}") for power in range(-3, 5) for step in (1, 2.5, 5)]
BYTES = [float(f"{step}e{power}") for power in range(6, 12) for step in (1, 2.5, 5)]
# By the name in Redis: the metric, what it says, and its labels after `tenant`.
COUNTERS = {
    "accepted": ("jobs_accepted", "Jobs that joined the queue.", []),
    "ended": ("jobs_ended", "Jobs that ended. The code is empty unless they failed.", ["kind", "status", "code"]),
    "retried": ("job_retries", "Attempts after which the job was queued again.", ["kind", "code"]),
}
HISTOGRAMS = {
    "wait": ("job_wait_seconds", "From a job's acceptance to its first start.", "pool", SECONDS),
    "run": ("job_run_seconds", "From an attempt's start to its answer.", "kind", SECONDS),
    "peak": ("job_peak_memory_bytes", "The most host memory that an attempt took.", "kind", BYTES),
}


@dataclass
class Exposition(Collector):
    lines: dict[tuple[str, str], Depth]
    figures: dict[str, Figures]
    slots: list[WorkerInfo]
    redis_bytes: int | None

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        return [*self._queue(), *self._counters(), *self._histograms(), self._slots(), *self._memory()]

    def _queue(self) -> Iterator[Metric]:
        for name, meaning, field in (
            ("jobs_queued", "Jobs that wait for a slot.", "queued"),
            ("jobs_running", "Jobs that a slot has taken.", "running"),
            ("queue_oldest_wait_seconds", "The age of the oldest queued job.", "oldest_wait_s"),
        ):
            values = {line: getattr(depth, field) for line, depth in self.lines.items()}
            yield _gauge(name, meaning, ["tenant", "pool"], values)

    def _counters(self) -> Iterator[Metric]:
        for stored, (name, meaning, labels) in COUNTERS.items():
            family = CounterMetricFamily(f"gradserve_{name}", meaning, labels=["tenant", *labels])
            for tenant, figures in self.figures.items():
                for (series, *values), count in sorted(figures.counters.items()):
                    if series == stored:
                        family.add_metric([tenant, *values, *[""] * (len(labels) - len(values))], count)
            yield family

    def _histograms(self) -> Iterator[Metric]:
        for stored, (name, meaning, label, bounds) in HISTOGRAMS.items():
            family = HistogramMetricFamily(f"gradserve_{name}", meaning, labels=["tenant", label])
            for tenant, figures in self.figures.items():
                for (series, *values), histogram in sorted(figures.histograms.items()):
                    if series == stored:
                        buckets = [
                            (floatToGoString(bound), histogram.count_up_to(bound)) for bound in [*bounds, float("inf")]
                        ]
                        family.add_metric([tenant, *values], buckets, histogram.total)
            yield family

    def _slots(self) -> Metric:
        # A state that no slot is in is still shown, so that an alert can compare it with 0.
        devices = sorted({"cpu", "cuda"} | {_device(slot) for slot in self.slots})
        counts: Counter[tuple[str, ...]] = Counter(
            {(device, state): 0 for device in devices for state in ("ready", "busy", "faulty")}
        )
        counts.update((_device(slot), _state(slot)) for slot in self.slots)
        return _gauge("slots", "Live slots. To a tenant, only its own jobs make one busy.", ["device", "state"], counts)

    def _memory(self) -> Iterator[Metric]:
        limits: Counter[tuple[str, ...]] = Counter()
        for slot in self.slots:
            limits[_device(slot), "host"] += slot.memory_mib * MIB
            if slot.device_memory_mib:
                limits[_device(slot), "device"] += slot.device_memory_mib * MIB
        yield _gauge("slot_memory_limit_bytes", "What the live slots may use, together.", ["device", "memory"], limits)
        for name, what in (("blob", "the stored blobs"), ("result", "the stored results"), ("cache", "the cache")):
            sizes = {(tenant,): getattr(figures, f"{name}_bytes") for tenant, figures in self.figures.items()}
            yield _gauge(f"{name}_bytes", f"The size of {what}.", ["tenant"], sizes)
        if self.redis_bytes is not None:
            yield GaugeMetricFamily("gradserve_redis_memory_bytes", "What Redis holds.", self.redis_bytes)


def _device(slot: WorkerInfo) -> str:
    return slot.device.partition(":")[0]


def _state(slot: WorkerInfo) -> str:
    if slot.fault:
        return "faulty"
    return "busy" if slot.busy else "ready"


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"gradserve_{name}", meaning, labels=labels)
    for series, value in values.items():
        family.add_metric(series, value)
    return family
