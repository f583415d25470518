"""Limits on the counts in a request. They hold for a new job: one that was stored before them can still be read."""

from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationInfo
from pydantic_core import CoreSchema, core_schema

NEW_JOB = object()  # the context in which to validate one


@dataclass(frozen=True)
class AtMost:
    """Annotates a number, or a list."""

    limit: int
    advice: str = "Give fewer"

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        described = handler(schema)
        return described | {"maxItems" if described["type"] == "array" else "maximum": self.limit}

    def _check(self, value: int | list[Any], info: ValidationInfo) -> int | list[Any]:
        count, found = (len(value), "it has {:,} entries") if isinstance(value, list) else (value, "it is {:,}")
        if info.context is NEW_JOB and count > self.limit:
            raise ValueError(f"{found.format(count)}, and the limit is {self.limit:,}. {self.advice}")
        return value
