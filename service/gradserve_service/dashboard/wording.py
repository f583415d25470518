"""Figures and texts as a page shows them. None comes out long, whatever goes in."""

import math
from datetime import UTC, datetime
from typing import Any

LIST_ITEMS = 12


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def ending(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[-length:]}"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'}"


def brief(value: Any, items: int = LIST_ITEMS) -> str:
    """Any JSON value, on one line."""
    match value:
        case None | []:
            return "none"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case list() | dict() if items == 0:
            return "…"
        case list():
            inner = [
                f"[{brief(item, items // 4)}]" if isinstance(item, list) else brief(item, items // 4)
                for item in value[:items]
            ]
            return clip(", ".join(inner), 240) + (f", … ({len(value):,} in all)" if len(value) > items else "")
        case dict():
            inner = [f"{clip(name, 60)}: {brief(value[name], items // 4)}" for name in list(value)[:items]]
            return "{" + clip(", ".join(inner), 240) + (", …}" if len(value) > items else "}")
    return clip(str(value), 300)


def shape_of(sizes: list[int]) -> str:
    return clip(" × ".join(map(str, sizes[:65])), 80) or "scalar"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds) or seconds > 1e9:
        return f"{seconds:.3g} s"
    seconds = max(seconds, 0)  # Redis's clock may be ahead of ours
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def size(count: float) -> str:
    """A number of bytes."""
    for unit, length in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= length:
            return f"{count / length:.4g} {unit}" if count >= 100 * length else f"{count / length:.3g} {unit}"
    return f"{count:.4g} B"
