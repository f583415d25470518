"""Each count in a request has a limit, which a new job must keep to and a stored one need not."""

import json

import pytest

from gradserve_common.protocol.errors import Refusal
from gradserve_common.protocol.faults import parse_request
from gradserve_common.protocol.registry import JOB_REQUEST

JOB = {"model": {"format": "layers", "layers": [{"type": "Tanh"}]}, "data": [{"inline": [1]}], "loss": "sum"}
SOLVE = {"vector": {"inline": [1]}}


@pytest.mark.parametrize(
    ("kind", "field", "limit"),
    [
        *(("density", "probes", 10_000), ("density", "steps", 100_000), ("eigen", "k", 10_000)),
        *((kind, "max_products", 1_000_000) for kind in ("eigen", "trace", "diagonal", "solve")),
        *(("deq", "max_iter", 1_000_000), ("deq", "backward_max_iter", 1_000_000), ("deq", "phantom_steps", 10_000)),
        *(("grad", "params", 100_000), ("probe", "taps", 100_000), ("grad", "first_batch", 2**31 - 1)),
    ],
)
def test_a_count_past_its_limit(kind, field, limit):
    def job(count):
        value = ["a"] * count if field in ("params", "taps") else count
        return json.dumps(JOB | (SOLVE if kind == "solve" else {}) | {"kind": kind, field: value})

    parse_request(job(limit))
    with pytest.raises(Refusal, match=f"^{field}: .*{limit + 1:,}.* the limit is {limit:,}"):
        parse_request(job(limit + 1))
    assert getattr(JOB_REQUEST.validate_json(job(limit + 1)), field) == json.loads(job(limit + 1))[field]


def test_the_schema_states_a_limit_for_every_whole_number():
    def unbounded(node, name):
        if isinstance(node, dict):
            if node.get("type") == "integer" and not node.keys() & {"maximum", "exclusiveMaximum", "const"}:
                yield name
            for key, item in node.items():
                yield from unbounded(item, f"{name}.{key}")
        elif isinstance(node, list):
            for item in node:
                yield from unbounded(item, name)

    assert not list(unbounded(JOB_REQUEST.json_schema(), ""))
