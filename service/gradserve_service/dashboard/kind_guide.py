"""What `/docs` says of a kind beyond its schema: a command that runs it, and what it needs."""

import json
import shlex
from functools import cache

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.registry import KINDS


def curl_line(kind: str, url: str, *, with_key: bool) -> str:
    headers = "-H 'Prefer: wait=60' -H 'Content-Type: application/json'"
    body = shlex.quote(KINDS[kind].example_json)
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
