"""A job of each kind that can be shared, in float64, with ragged batches and dropout."""

import torch
from torch import nn

from gradserve_layers import AdditiveCoupling, Reversible

SIZES = (3, 1, 4, 2, 5)
LOSS = {"loss": "cross_entropy"}


class Cell(nn.Linear):
    def forward(self, z, x):
        return torch.tanh(0.3 * super().forward(z) + x)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3)).double()


def batches(sizes=SIZES):
    return [(torch.randn(size, 3, dtype=torch.float64), torch.randint(3, (size,))) for size in sizes]


def couplings():
    return Reversible(AdditiveCoupling(nn.Linear(2, 2), nn.Linear(2, 2))).double()


def with_metric(model, batch):
    output = model(batch[0])
    return nn.functional.cross_entropy(output, batch[1]), {"mean": output.mean()}


def job(name):
    """Its kind, its model, its batches and its fields."""
    kind, model, data = name.partition(" ")[0], network(nn.Dropout(0.2)), batches()
    vector, queries = torch.randn(31, dtype=torch.float64), batches([2])
    rows = torch.randn(2, sum(SIZES), 3, dtype=torch.float64)
    fields = {
        "grad": LOSS | {"wrt": "both"},
        "hvp": LOSS | {"vector": vector, "damping": 0.5, "matrix": "fisher"},
        "forward": {},
        "jvp": {"input_vector": rows},
        "jacobian": {},
        "deq": LOSS,
        "invertible": LOSS,
        "eigen": LOSS | {"k": 2, "tol": 1e-10, "eigenvectors": False},
        "trace": LOSS | {"max_products": 8},
        "diagonal": {"loss": nn.CrossEntropyLoss(reduction="sum"), "max_products": 8},
        "density": LOSS | {"steps": 4, "probes": 2},
        "solve": LOSS | {"vector": vector, "matrix": "ggn", "damping": 0.1, "tol": 1e-11},
        "influence": LOSS | {"query": queries[0], "tol": 1e-11},
        "factors": LOSS | {"max_samples": 8},
        "self_influence": LOSS | {"params": "0.*"},
        "index": LOSS | {"dimensions": 8, "params": "0.weight"},
        "attribution": LOSS | {"queries": queries, "top_k": 3, "per": "parameter", "params": "0.*"},
        "attribution refined": LOSS | {"queries": queries, "refine": 3, "params": "0.*"},
        "landscape": {"objective": with_metric, "points": 2},
        "landscape eigen": LOSS | {"directions": "eigen", "axes": 1, "points": 2, "return_directions": False},
        "laplace": LOSS | {"inputs": queries, "params": "0.*"},
        "laplace full": LOSS | {"inputs": queries, "structure": "full"},
        "jacobian params": {"wrt": "params"},
        "diagonal ggn": LOSS | {"matrix": "ggn"},
        "trace groups": LOSS | {"groups": ["*.bias"], "params": "3.*", "max_products": 8},
        "trace layers": {"objective": with_metric, "groups": "layer", "max_products": 4},
        "density groups": {"objective": with_metric, "groups": "layer", "steps": 2, "probes": 1},
    }[name]
    if kind == "deq":
        model = Cell(3, 3).double()
    if kind == "invertible":
        model, data = couplings(), [(torch.cat([x, x[:, :1]], 1), y) for x, y in data]
    return kind, model, data, fields | {"seed": 5}


IN_ONE_PASS = ["grad", "hvp", "forward", "jvp", "jacobian", "deq", "invertible"]
SPREAD = [*IN_ONE_PASS, "factors", "self_influence", "index", "attribution", "landscape", "laplace", "laplace full"]
ON_DEVICES = [*SPREAD, "eigen", "trace", "diagonal", "density", "solve", "influence", "attribution refined"]
ON_DEVICES += ["landscape eigen", "jacobian params", "diagonal ggn", "trace groups", "trace layers", "density groups"]


def answer(client, name, **more):
    """All of it that does not depend on how it was run. Eigenvectors, and so an index's rows, may differ in sign."""
    kind, model, data, fields = job(name)
    result = client.run(kind, model, data, **fields, **more)
    tensors = result.tensors
    if kind == "index":
        tensors = {"rows": client.job(result.id).result(download=True).index["rows"].shape}
    unlike = {"jobs", "reports", "residual", "residuals", "ranking_change", "approximation", "method", "parameters"}

    def numbers(returned):
        kept = {name: value for name, value in returned.items() if name not in unlike}
        return kept | {"groups": {name: numbers(group) for name, group in kept.get("groups", {}).items()}}

    return numbers(result.values | tensors), sorted(result.warning_codes)


def assert_same_answer(client, name, **sharing):
    (shared, its_warnings), (whole, warnings) = answer(client, name, **sharing), answer(client, name)
    torch.testing.assert_close(shared, whole, rtol=1e-8, atol=1e-10)
    assert its_warnings == warnings
