"""The commands about API keys."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from gradserve.admin import SERVICE_MODULES, require_server
from gradserve.cli.options import Json

if TYPE_CHECKING:
    from gradserve.admin.keys import Key

DataDir = Annotated[
    Path | None,
    Option(help="That of `gradserve serve`, unless GRADSERVE_REDIS_URL is set. [default: ~/.local/share/gradserve]"),
]

app = Typer(
    help="Create, list and revoke API keys. No service needs a restart.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def create(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Whose key it is. A tenant's keys share jobs and blobs.")],
    as_json: Json = False,
    data_dir: DataDir = None,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    require_server(SERVICE_MODULES)
    from gradserve.admin.keys import create_key

    secret, key, first = create_key(tenant, data_dir)
    print(json.dumps({"key": secret} | _described(key), indent=2) if as_json else secret)
    _say(f"This is key {key.id}, of {tenant}. It cannot be shown again. Clients read it from GRADSERVE_API_KEY.")
    if first:
        _say(
            "The service needs a key from now on. Jobs and blobs that were sent without one are kept, and belong to "
            "the tenant `default`: `gradserve keys create default` makes a key for them."
        )


@app.command("list")
def list_(as_json: Json = False, data_dir: DataDir = None) -> None:
    """List the keys, oldest first."""
    require_server(SERVICE_MODULES)
    from gradserve.admin.keys import list_keys

    keys = [_described(key) for key in list_keys(data_dir)]
    if as_json:
        print(json.dumps(keys, indent=2))
    elif keys:
        rows = [
            ["ID", "TENANT", "SOURCE", "CREATED", "REVOKED"],
            *([cell or "-" for cell in key.values()] for key in keys),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        _say("There are no keys. `gradserve keys create TENANT` makes one.")


@app.command()
def revoke(
    key: Annotated[str, Argument(metavar="KEY", help="Its id, or the key itself.")],
    as_json: Json = False,
    data_dir: DataDir = None,
) -> None:
    """End a key for good, on every service. Its tenant's jobs and blobs stay."""
    require_server(SERVICE_MODULES)
    from gradserve.admin.keys import revoke_key

    revoked, last = revoke_key(key.strip(), data_dir)
    print(json.dumps(_described(revoked), indent=2) if as_json else f"Key {revoked.id} of {revoked.tenant} is revoked.")
    if last:
        _say("No key is left, so the service admits no one until `gradserve keys create TENANT` makes one.")


def _described(key: "Key") -> dict[str, Any]:
    times = {"created_at": key.created_at, "revoked_at": key.revoked_at}
    described = {"id": key.id, "tenant": key.tenant, "source": "seed" if key.seeded else "created"}
    return described | {name: time and f"{time:%Y-%m-%dT%H:%M:%SZ}" for name, time in times.items()}


def _say(message: str) -> None:
    print(message, file=sys.stderr)
