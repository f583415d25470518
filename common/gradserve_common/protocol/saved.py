"""The part of a job's answer that is not tensors, as its result's file holds it."""

import json
from collections.abc import Mapping
from typing import Any

RECORD_KEY, RECORD_VERSION = "gradserve.record", 1


def write_record(fields: Mapping[str, Any]) -> str:
    """From some or all of a record's fields. A sandbox knows only its `kind`, `values` and warnings."""
    return json.dumps({"version": RECORD_VERSION, **fields}, separators=(",", ":"), default=str, skipkeys=True)
