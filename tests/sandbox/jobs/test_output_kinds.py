"""The kinds forward, jvp and jacobian, through the whole service."""

import copy
import io

import pytest
import torch
from torch import nn

import gradserve
from gradserve_layers import DEQ
from tests.sandbox.small_jobs import SmallJobs

close = torch.testing.assert_close


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.fc = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh()), nn.Linear(5, 3)

    def forward(self, features, labels=None):
        hidden = self.body(features)
        logits = self.fc(hidden)
        return {"logits": logits, "aux": (hidden, None, logits.argmax(1)), "rows": len(features), "labels": labels}


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, z, x):
        return (0.3 * self.fc(z) + x).tanh()


class Force(nn.Linear):
    def forward(self, x):
        return torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)[0]


class Root(nn.Linear):
    def forward(self, x):
        return super().forward(x).sqrt()


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(7, 4)


def test_forward_joins_nested_outputs_and_returns_the_buffers(client, x):
    model = Heads()
    twin = copy.deepcopy(model)
    result = client.forward(model, [{"features": it, "labels": torch.zeros(len(it))} for it in x.split(4)])
    first, second = map(twin, x.split(4))
    close(result.output["logits"], torch.cat([first["logits"], second["logits"]]))
    close(result.output["aux"][1:], (None, result.output["logits"].argmax(1)))
    assert (result.output["rows"], result.output["labels"]) == ([4, 3], None)
    close(result.buffers, dict(twin.named_buffers()))
    assert "buffers" not in client.forward(model, x, mode="eval").tensors


@pytest.mark.parametrize(
    "form", [dict, lambda v: list(v.values()), lambda v: torch.cat([v["fc.weight"].flatten(1), v["fc.bias"]], 1)]
)
def test_jvp_takes_a_stack_of_vectors_in_any_form(client, x, form):
    model = Heads().eval()
    v, dx = {"fc.weight": torch.randn(2, 3, 5), "fc.bias": torch.randn(2, 3)}, torch.randn(2, 7, 4)
    result = client.jvp(model, iter(x.split(3)), vector=form(v), input_vector=dx, params=["fc.*"])
    hidden, moved = zip(*(torch.func.jvp(model.body, (x,), (it,)) for it in dx), strict=True)
    hidden, moved = hidden[0], torch.stack(moved)
    close(result.jvp["logits"], moved @ model.fc.weight.T + hidden @ v["fc.weight"].mT + v["fc.bias"][:, None])
    close(result.jvp["aux"], (moved, None, None))
    close(result.output["logits"], model.fc(hidden))


def test_a_deq_has_all_three_and_reports(client, x):
    model, x = DEQ(Cell(), tol=1e-12), x.double()
    cell = copy.deepcopy(model.cell).double()

    def unrolled(x):
        z = torch.zeros_like(x)
        for _ in range(60):
            z = cell(z, x)
        return z

    expected = torch.vmap(torch.func.jacrev(unrolled))(x)
    result = client.jacobian(model, iter(x.split(4)), dtype="float64")
    close(result.jacobian, expected)
    assert list(result.tensors) == ["jacobian"]
    product = client.jvp(model, x, input_vector=x, dtype="float64")
    close(product.jvp, (expected @ x[..., None])[..., 0])
    for it in (result, product):
        assert it.reports["deq"]["backward"]["converged"]
    assert client.forward(model, x, dtype="float64").reports["deq"]["forward"]["residual"] < 1e-12


@pytest.mark.parametrize("options", [{"tol": 0.05}, {"max_iter": 3, "on_unconverged": "warn"}])
def test_a_deq_that_is_solved_roughly_has_a_rough_product(client, x, options):
    cell = Cell()
    rough, exact = (client.jvp(DEQ(cell, **it), x, input_vector=x).jvp for it in (options, {}))
    assert 0 < (rough - exact).norm() < 0.1 * exact.norm()


def test_a_model_may_count_on_an_input_that_requires_a_gradient(client, x):
    model = Force(4, 2, bias=False)
    close(client.forward(model, x).output, 2 * x @ model.weight.T @ model.weight)
    close(client.jvp(model, x, vector=[model.weight]).jvp, 4 * x @ model.weight.T @ model.weight)


def test_errors_name_their_cause(client, x):
    with pytest.raises(gradserve.NonFinite, match="Root") as caught:
        client.forward(nn.Sequential(Root(4, 4), nn.Tanh()), x)
    assert "sqrt" in caught.value.where["code"]
    with pytest.raises(gradserve.InvalidModel, match=r"body\.1"):
        client.jacobian(Heads(), x)
    with pytest.raises(gradserve.RequestError, match="input_vector"):
        client.jvp(Heads(), x)
    with pytest.raises(gradserve.InvalidData, match="joined on axis 0"):
        client.forward(nn.Tanh(), iter([x, x.T]))


def test_files_and_inline_batches_are_read_as_for_a_gradient(tmp_path, x):
    jobs, saved = SmallJobs(tmp_path), io.BytesIO()
    torch.save([(it, torch.zeros(len(it))) for it in x.split(4)], saved)
    close(jobs.run("forward", saved.getvalue()).tensors["output"], jobs.model(x))
    assert jobs.host.steps == [(1, 2, "batches"), (2, 2, "batches")]

    whole_numbers, at = {"inline": {"input": [[1, 2, 3, 4]]}}, torch.arange(1.0, 5)[None]
    close(jobs.run("jacobian", whole_numbers).tensors["jacobian"], torch.func.jacrev(jobs.model)(at)[:, :, 0])
    shards = [jobs.file({"fc.weight": torch.zeros(3, 5)}), jobs.file({"fc.bias": torch.ones(3)})]
    close(jobs.run("jvp", x, vector={"shards": shards}, params=["fc.*"]).tensors["jvp"], torch.ones(7, 3))


def test_a_transformers_cache_is_left_out(tmp_path):
    transformers = pytest.importorskip("transformers")
    jobs = SmallJobs(tmp_path)
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(6).view(2, 3)
    config.architectures = ["GPT2LMHeadModel"]
    weights = jobs.host.add_tensors({name: it.clone() for name, it in model.state_dict().items()})
    jobs.spec = {"format": "transformers", "config": jobs.host.add(config.to_json_string()), "checkpoint": weights}
    output = jobs.run("forward", {"input_ids": tokens, "labels": tokens}).tensors["output"]
    close(output, {"logits": model(tokens).logits})
