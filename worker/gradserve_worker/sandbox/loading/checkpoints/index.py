"""The JSON file that lists which shard of a checkpoint holds each weight."""

import json
from collections.abc import Collection, Mapping
from typing import BinaryIO

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.tensorfile import looks_like_safetensors
from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.loading.files.sniffing import start_of


def read_index(stream: BinaryIO) -> dict[str, str] | None:
    """The name of each weight's file, or None if this is no index."""
    start = start_of(stream)
    if looks_like_safetensors(start):
        return None
    if not start.decode(json.detect_encoding(start), errors="replace").lstrip().startswith("{"):
        return None
    files = json.load(stream).get("weight_map")
    return {key: str(name) for key, name in files.items()} if isinstance(files, dict) else None


def check_complete(index: Mapping[str, str], keys: Collection[str]) -> None:
    if absent := sorted({name for key, name in index.items() if key not in keys}):
        raise JobFailure(
            "invalid_model",
            f"The checkpoint's index lists shards that were not sent: {listed(absent)}.",
            'Send every file that the index lists, as {"shards": [...]}.',
            files=absent[:100],
        )
