"""Every kind, found in `kinds/`."""

import operator
import pkgutil
from functools import lru_cache, reduce
from importlib import import_module
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from gradserve_common.protocol import kinds
from gradserve_common.protocol.fields import Request
from gradserve_common.protocol.kind import Kind
from gradserve_common.protocol.roles import FieldForm

KINDS: dict[str, Kind] = {
    module.name: import_module(f"{kinds.__name__}.{module.name}").KIND
    for module in pkgutil.iter_modules(kinds.__path__)
}

_ANY_REQUEST: Any = reduce(operator.or_, (kind.request for kind in KINDS.values()))
JOB_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[_ANY_REQUEST, Field(discriminator="kind")])


@lru_cache(maxsize=256)
def forms_of(kind: str) -> dict[str, FieldForm]:
    """Of the kind's fields, and of any other kind's, so that a misplaced one reaches the service, which refuses it."""
    forms = {name: form for other in KINDS.values() for name, form in other.forms.items()}
    return forms | KINDS[kind].forms if kind in KINDS else forms


def stays_on_service(kind: str) -> bool:
    """A record may be of a kind that this gradserve does not know."""
    return kind in KINDS and KINDS[kind].stays_on_service


def job_schema(ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
    """The JSON schema of a request, in which each kind has its example."""
    schema = JOB_REQUEST.json_schema(ref_template=ref_template)
    for kind in KINDS.values():
        schema["$defs"][kind.request.__name__]["examples"] = [kind.example_request]
    return schema
