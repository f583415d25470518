"""What `/docs` says of a kind beyond its schema: a command that runs it, what it needs, and what comes back."""

import json
import shlex
from functools import cache
from typing import NamedTuple

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.registry import KINDS
from gradserve_common.protocol.returns import InResultFile


class Returned(NamedTuple):
    name: str
    is_array: bool
    description: str


def curl_line(kind: str, url: str, *, with_key: bool) -> str:
    fields = ",\n  ".join(f'"{name}": {json.dumps(value)}' for name, value in KINDS[kind].example_request.items())
    headers = "-H 'Prefer: wait=60' -H 'Content-Type: application/json'"
    body = shlex.quote(f"{{\n  {fields}\n}}")
    return f"{curl(url, '/v1/jobs', with_key=with_key)} \\\n  {headers} -d {body}"


def curl(url: str, path: str, *, with_key: bool) -> str:
    command = f"curl {shlex.quote(url + path)}"
    return f'{command} -H "Authorization: Bearer $GRADSERVE_API_KEY"' if with_key else command


@cache
def required(kind: str) -> list[str]:
    """The fields without which its example is refused. A schema cannot say that it needs `loss` or `objective`."""
    example, found = KINDS[kind].example_request, []
    for name in example:
        try:
            parse_request(json.dumps({other: value for other, value in example.items() if other != name}))
        except Refusal:
            found.append(name)
    return found


def returned(kind: str) -> list[Returned]:
    """The kind's own come first."""
    returns = KINDS[kind].returns
    fields = sorted(returns.model_fields.items(), key=lambda entry: entry[0] not in returns.__annotations__)
    return [
        Returned(name, any(isinstance(mark, InResultFile) for mark in field.metadata), field.description or "")
        for name, field in fields
    ]
