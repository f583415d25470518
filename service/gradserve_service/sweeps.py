"""The header by which a client says that a job is one of a sweep's."""

import hashlib
import json
from typing import Annotated
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, ValidationError

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.records import SWEEP_HEADER, SweepPart

SWEEP_EXAMPLE = "key=run-7&checkpoint=step50.pt&total=3"


class _Header(BaseModel):
    key: Annotated[str, Field(min_length=1, max_length=200)]
    checkpoint: Annotated[str, Field(min_length=1, max_length=200)]
    total: Annotated[int, Field(gt=0, lt=2**31)]


def sweep_part(header: str | None, job: Request) -> SweepPart | None:
    if header is None:
        return None
    try:
        given = _Header.model_validate(dict(parse_qsl(header)))
    except ValidationError as error:
        fault = error.errors()[0]
        text = f"{fault['loc'][0]}: {fault['msg']}. Write it as in {SWEEP_EXAMPLE}"
        fields = [{"field": SWEEP_HEADER, "message": text}]
        raise Refusal("invalid_request", f"{SWEEP_HEADER}: {text}.", fields=fields) from None
    # A list takes any job of a sweep for all of them, so those that differ in these are of different sweeps.
    shared = json.dumps([given.key, given.total, job.kind, sorted(set(job.tags))])
    return SweepPart(
        id=hashlib.sha256(shared.encode()).hexdigest()[:20], checkpoint=given.checkpoint, total=given.total
    )
