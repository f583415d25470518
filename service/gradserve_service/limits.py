"""Refuses what is past a limit, and names the limit."""

from gradserve_common.protocol.errors import Refusal
from gradserve_common.settings import Settings


def enforce(settings: Settings, setting: str, amount: int, excess: str, advice: str = "Send less at once") -> None:
    """`excess` says what is too large, with `{}` where the limit goes."""
    limit: int = getattr(settings, setting)
    if amount > limit:
        variable = f"GRADSERVE_{setting.upper()}"
        message = f"{excess.format(limit)}, which is the limit. {advice}, or raise {variable}."
        raise Refusal("too_large", message, limit=limit, setting=variable)
