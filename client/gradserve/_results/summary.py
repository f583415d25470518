"""A job's record in a few lines: as text for a terminal, and as HTML for a notebook."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from itertools import islice
from typing import Any

from gradserve.errors import described
from gradserve_common.protocol.records import JobRecord, TensorInfo
from gradserve_common.protocol.text import plain

MOST_ITEMS, MOST_ARRAYS, MOST_REPORTS = 10, 4, 12
UNSHOWN = frozenset(
    {
        "groups",
        "parameters",
        "loss_weight",
        "changed_buffers",
        "loss_parameters",
        "unreached_parameters",
        "findings",
        "reports",
    }
)
LEFT = "text-align:left;vertical-align:top;white-space:pre-wrap"


def rows(record: JobRecord) -> list[tuple[str, str]]:
    values = record.values
    shown = {name: value for name, value in values.items() if name not in UNSHOWN and value not in ({}, [])}
    found = [(name, brief(value, "\n" if isinstance(value, dict) else ", ")) for name, value in shown.items()]
    found += _reports(values.get("reports"), "reports") + _reports(_groups(values.get("groups")), "groups")
    found += _arrays({name: info for name, info in record.tensors.items() if name not in values})
    if not record.ended and record.progress.total:
        found.append(("progress", f"{record.progress.done}/{record.progress.total} {record.progress.unit}"))
    stats = record.stats
    figures = {"{:.3g} s": stats.run_s, "on {}": stats.device, "peak {:,.0f} MiB": stats.peak_memory_mib}
    figures["queued {:.3g} s"] = stats.queued_s
    ran = ", ".join(form.format(figure) for form, figure in figures.items() if figure is not None)
    found += [(name, text) for name, text in [("run", ran), ("tags", ", ".join(record.tags))] if text]
    found += [("seed", str(record.seed))] if record.seed else []
    found += [("env", ", ".join(record.env))] if record.env else []
    found += [("warning", warning) for warning in record.warnings]
    return [(plain(name), plain(text)) for name, text in found]


def findings(record: JobRecord) -> list[tuple[str, str]]:
    """The code and the words of each finding of a `check`."""
    found = record.values.get("findings")
    return [
        (plain(str(finding.get("code"))), described(finding.get("message"), finding.get("where"), finding.get("hint")))
        for finding in (found if isinstance(found, list) else ())
        if isinstance(finding, dict)
    ]


def brief(value: Any, separator: str = ", ") -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if not isinstance(value, dict | list):
        return str(value)
    if isinstance(value, dict):
        items = [f"{key}: {brief(entry)}" for key, entry in islice(value.items(), MOST_ITEMS)]
    else:
        items = [brief(entry) for entry in value[:MOST_ITEMS]]
    if len(value) > MOST_ITEMS:
        items.append(f"… {len(value) - MOST_ITEMS:,} more")
    text = separator.join(items)
    return f"[{text}]" if isinstance(value, list) else text


def as_text(record: JobRecord) -> str:
    table = rows(record)
    width = max((len(name) for name, _ in table), default=0)
    lines = [
        _title(record),
        *(f"  {name:{width}}  {text}".replace("\n", "\n" + " " * (width + 4)) for name, text in table),
    ]
    return "\n\n".join(["\n".join(lines), *(f"{code}: {words}" for code, words in findings(record))])


def as_html(record: JobRecord) -> str:
    """In <code> and <pre>, which a notebook does not search for mathematics or links."""
    cells = "".join(
        f'<tr><th style="{LEFT}"><code>{escape(name)}</code></th>'
        f'<td style="{LEFT}"><code>{escape(text)}</code></td></tr>'
        for name, text in rows(record)
    )
    found = "".join(
        f'<pre style="{LEFT};border-left:3px solid #d55e00;padding-left:.8em;margin:.8em 0">'
        f"<b>{escape(code)}</b>: {escape(words)}</pre>"
        for code, words in findings(record)
    )
    return f"<div><b>{escape(_title(record))}</b><table>{cells}</table>{found}</div>"


def _title(record: JobRecord) -> str:
    return plain(f"{record.kind} job {record.id}")


def _groups(groups: Any) -> dict[str, Any]:
    """Without their figures for each parameter."""
    return {
        group: {name: value for name, value in own.items() if not isinstance(value, dict)}
        for group, own in (groups.items() if isinstance(groups, dict) else ())
        if isinstance(own, dict)
    }


def _reports(reports: Any, what: str) -> list[tuple[str, str]]:
    """A line for each of a DEQ's two solves, and one for any other layer or group."""
    lines = []
    for layer, report in reports.items() if isinstance(reports, dict) else ():
        if isinstance(report, dict) and all(isinstance(part, dict | None) for part in report.values()):
            lines += [(f"{layer} {name}", brief(part)) for name, part in report.items() if part]
        else:
            lines.append((layer, brief(report)))
    if len(lines) > MOST_REPORTS:
        lines[MOST_REPORTS:] = [("…", f"{len(lines) - MOST_REPORTS} more {what}")]
    return lines


def _arrays(tensors: Mapping[str, TensorInfo]) -> Iterator[tuple[str, str]]:
    groups: dict[str, dict[str, TensorInfo]] = {}
    for name, info in tensors.items():
        groups.setdefault(name.partition("/")[0], {})[name] = info
    for head, group in groups.items():
        if len(group) <= MOST_ARRAYS:
            yield from ((name, f"{info.dtype} {info.shape}") for name, info in group.items())
        else:
            dtypes = " and ".join(dict.fromkeys(info.dtype for info in group.values()))
            count = sum(math.prod(info.shape) for info in group.values())
            yield head, f"{len(group):,} arrays of {dtypes}, {count:,} numbers"
