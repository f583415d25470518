"""A sweep's headline value over its checkpoints, laid out as by `Sweep.plot`. It needs only the jobs' brief records."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from gradserve_common.protocol.plots import MAX_SERIES, Panel, PlotData, Series, label
from gradserve_common.protocol.records import JobRecord
from gradserve_common.store.queue.views import HEADLINES

DRAWN = [name for name in HEADLINES if name != "samples"]  # which is the same at every checkpoint


def curve_of(records: Iterable[JobRecord]) -> PlotData | None:
    """None unless some job has a finite number to show. A job that was sent again takes the place of the first."""
    jobs = {record.sweep.checkpoint: record for record in records if record.sweep}
    value = next((name for name in DRAWN if any(name in job.values for job in jobs.values())), "")
    curves: dict[str, dict[float, float]] = defaultdict(dict)
    for place, job in enumerate(jobs.values(), 1):
        for name, number in _numbers(job.values.get(value)).items():
            curves[name][place] = number
    if not curves:
        return None
    first = next(iter(jobs.values()))
    assert first.sweep
    panel = Panel(
        title=label(f"{first.kind} over {first.sweep.total} checkpoints"),
        x_label="checkpoint",
        y_label=value,
        names=[label(name) for name in jobs],
        series=[
            Series(label=name, x=list(at), y=list(at.values())) for name, at in sorted(curves.items())[:MAX_SERIES]
        ],
    )
    return PlotData(version=1, panels=[panel])


def _numbers(value: object) -> dict[str, float]:
    """The finite ones, by what to call each curve. The job's own code may have written anything."""
    entries = value[:MAX_SERIES] if isinstance(value, list) else [value]
    return {
        f"#{rank}" if len(entries) > 1 else "": float(entry)
        for rank, entry in enumerate(entries, 1)
        if isinstance(entry, int | float) and abs(entry) <= sys.float_info.max
    }
