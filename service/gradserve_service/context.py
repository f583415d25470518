"""What every route works with."""

from dataclasses import dataclass

from fastapi import Request

from gradserve_common.settings import Settings
from gradserve_common.store import Store
from gradserve_common.store.queue.changes import Changes
from gradserve_service.keyring import Keyring


@dataclass(frozen=True)
class Context:
    settings: Settings
    store: Store
    changes: Changes
    keyring: Keyring


def caller(request: Request) -> tuple[Context, str]:
    """The service, and the tenant whom the gate let in."""
    state = request.scope["state"]
    return state["context"], state["tenant"]
