"""What FastAPI cannot see for itself: the bodies that we stream, keys, and the shape of a refusal."""

from functools import cache
from typing import Any

from fastapi import FastAPI

from gradserve_common.protocol.errors import Problem
from gradserve_common.protocol.records import RETENTION_HEADER
from gradserve_common.protocol.registry import job_schema
from gradserve_service.problems import MEDIA_TYPE

SCHEMAS = "#/components/schemas/"
BINARY = {"type": "string", "format": "binary"}

REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"description": "Refused", "content": {MEDIA_TYPE: {"schema": {"$ref": SCHEMAS + "Problem"}}}}
    for status in ("4XX", "5XX")
}
JOB_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": {"$ref": SCHEMAS + "JobRequest"}},
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["job"],
                "properties": {"job": {"$ref": SCHEMAS + "JobRequest"}},
                "additionalProperties": BINARY,
            }
        },
    },
}
BLOB_BODY = {"required": True, "content": {"application/octet-stream": {"schema": BINARY}}}


def header(name: str, description: str) -> dict[str, Any]:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


PREFER = header(
    "Prefer",
    "`wait=N` waits up to N seconds for the job to end; `result` adds a small result; "
    "`volatile` lets a 202 come before the job is on disk. All else is ignored.",
)
RETENTION = header(RETENTION_HEADER, "`cache` lets the files be evicted, since you can send them again.")


def install(app: FastAPI) -> None:
    generate = app.openapi

    @cache
    def complete() -> dict[str, Any]:
        document = generate()
        job = job_schema(ref_template=SCHEMAS + "{model}")
        components = document["components"]
        components["schemas"] |= job.pop("$defs") | {"JobRequest": job, "Problem": Problem.model_json_schema()}
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document

    app.openapi = complete  # type: ignore[method-assign]
