"""Requests that schemathesis makes from our OpenAPI document, valid and not, against a real service."""

import json

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from gradserve_common.settings import Settings
from gradserve_service.app import create_app
from tests.cluster import Cluster
from tests.service.line_job import SOURCE, digest, job

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]
KEY = {"Authorization": "Bearer a-key"}
ROUTES = [
    (method.upper(), path) for path, route in create_app(Settings()).openapi()["paths"].items() for method in route
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """With a worker, so that there are real results and errors to hold against the document."""
    with Cluster(tmp_path_factory.mktemp("openapi"), api_keys="ann:a-key") as cluster:
        cluster.start_service()
        cluster.start_worker()
        cluster.http.headers.update(KEY)
        yield cluster


@pytest.fixture(scope="module")
def document(service):
    return schemathesis.openapi.from_dict(service.http.get("/openapi.json").json())


def check(service, case):
    return case.call_and_validate(base_url=service.url, headers=KEY, checks=CHECKS, timeout=60)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_made_up_requests_get_answers_that_the_document_describes(service, document, method, path):
    operation = document[path][method]
    cases = operation.as_strategy(GenerationMode.POSITIVE)
    if operation.body or operation.query or "{digest}" in path:  # elsewhere the document forbids nothing
        cases = st.one_of(cases, operation.as_strategy(GenerationMode.NEGATIVE))

    @given(cases)
    @settings(max_examples=60 if operation.body or operation.query else 15, phases=[Phase.generate])
    def ask(case):
        check(service, case)

    ask()


@pytest.mark.parametrize("status", ["succeeded", "failed", "canceled"])
def test_a_real_job_gets_answers_that_the_document_describes(service, document, status):
    """A made-up id finds nothing, so it tries only the refusals."""
    service.http.post("/v1/blobs", content=SOURCE).raise_for_status()
    fields = {"succeeded": {}, "failed": {"params": ["absent"]}, "canceled": {"device": "cuda"}}[status]
    submit = document["/v1/jobs"]["POST"].Case(
        body=job({"blob": digest(SOURCE)}, **fields),
        media_type="application/json",
        headers={} if status == "canceled" else {"Prefer": "wait=60, result"},
    )
    own = {"path_parameters": {"id": json.loads(check(service, submit).content)["id"]}}
    assert json.loads(check(service, document["/v1/jobs/{id}/cancel"]["POST"].Case(**own)).content)["status"] == status
    reads = [document[path][method].Case(**own) for method, path in ROUTES if method == "GET" and "{id}" in path]
    for case in [
        *reads,
        document["/v1/jobs/{id}/result"]["GET"].Case(**own, query={"format": "json"}),
        document["/v1/jobs"]["GET"].Case(),
    ]:
        got = check(service, case)
        head = service.http.head(got.request.url)
        assert (head.status_code, head.content) == (got.status_code, b"")
        for name in ("content-type", "content-length", "content-disposition", "vary"):
            assert head.headers.get_list(name) == got.headers.get(name, [])
    assert check(service, document["/v1/jobs/{id}"]["DELETE"].Case(**own)).status_code == 204
