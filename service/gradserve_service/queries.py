"""Refuses a misspelt query parameter, which would otherwise give an answer to another question."""

from fastapi import Request

from gradserve_common.protocol.errors import Refusal


def allow_only(request: Request, *names: str) -> None:
    if unknown := request.query_params.keys() - names:
        field, text = min(unknown)[:100], f"there is no such parameter; there are {', '.join(names)}"
        raise Refusal("invalid_request", f"{field}: {text}.", fields=[{"field": field, "message": text}])
