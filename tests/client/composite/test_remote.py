"""`client.remote`, against the same model in this process."""

import copy
import ctypes
import os
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import gradserve
from examples import gradient_penalty

Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(5, 4, max_norm=1.0), nn.Linear(4, 5)
        self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied[1].weight = self.tied[0].weight
        self.tied = nn.Sequential(self.tied[0], nn.BatchNorm1d(4), nn.Tanh(), self.tied[1])
        self.normed = parametrizations.spectral_norm(nn.Linear(4, 4))
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)

    def forward(self, x, ids):
        return self.head(self.frozen(self.normed(self.tied(x + self.tokens(ids)))))


def gradients(*modules):
    return [it.grad for module in modules for it in module.parameters()]


def test_training_gives_the_same_parameters_and_buffers(client):
    start = nn.ModuleList([nn.Linear(3, 4), Mixed(), nn.Linear(5, 2)]).double()
    batches = [(torch.randn(6, 3).double(), torch.randint(5, (6,))) for _ in range(4)]

    def train(wrap):
        before, model, after = layers = copy.deepcopy(start)
        called = wrap(model)
        optimizer = torch.optim.AdamW(nn.ModuleList([before, called, after]).parameters(), 0.05, eps=1e-4)
        for step in range(3):
            called.train(step < 2)
            optimizer.zero_grad()
            sum(after(called(before(x), ids=ids)).square().mean() for x, ids in batches[step : step + 2]).backward()
            optimizer.step()
        return layers.state_dict(), gradients(layers)

    assert_close(train(client.remote), train(lambda model: model))


def test_it_is_the_model_under_the_same_names(client):
    model = Mixed()
    remote = client.remote(model)
    assert [(name, id(it)) for name, it in remote.named_parameters()] == [
        (name, id(it)) for name, it in model.named_parameters()
    ]
    assert remote.eval() is remote
    assert not model.training
    assert model.train().training == remote.training
    other = nn.Sequential(Mixed())
    nn.Sequential(remote).load_state_dict(other.state_dict())
    assert_close(model.state_dict(), other[0].state_dict())
    assert_close(remote.double().state_dict(), model.state_dict())

    twin = copy.deepcopy(remote)
    assert type(twin) is type(remote)
    twin(torch.randn(3, 4).double(), torch.arange(3)).sum().backward()
    assert twin.head.bias.grad.tolist() == [3] * 5
    assert model.head.bias.grad is None


def test_inside_another_job_it_is_its_model(client):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    remote = client.remote(model)
    client.grad(remote, x, loss="sum").apply(remote)
    client.remote(nn.Sequential(remote))(x).sum().backward()
    assert model.bias.grad.tolist() == [8, 8]
    remote.register_forward_hook(lambda *_: None)
    with pytest.raises(gradserve.RequestError, match="put its hooks on the model"):
        client.grad(remote, x, loss="sum")


def test_dropout_keeps_its_mask_going_back_and_draws_anew_going_forward(client):
    remote, x = client.remote(nn.Dropout(0.5)), torch.ones(200, requires_grad=True)
    first, second = remote(x), remote(x)
    assert not first.equal(second)
    (gradient,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    assert_close(gradient, 4 * first)
    assert_close(torch.autograd.grad(gradient.sum(), x)[0], 4 * first)
    torch.manual_seed(0)
    assert remote(x).equal(first)
    assert client.remote(nn.Dropout(), seed=3)(x).equal(client.remote(nn.Dropout(), seed=3)(x))
    assert client.remote(nn.Dropout(), mode="eval")(x).equal(x)


def test_the_backward_pass_has_the_values_of_its_forward_pass(client):
    model, x = nn.Linear(300, 300), torch.randn(2, 300, requires_grad=True)
    expected = torch.autograd.grad(model(x).relu().sum(), [x, model.weight])
    output = client.remote(model)(x).relu_()
    with torch.no_grad():
        model.weight.zero_()
        x.zero_()
    assert_close(torch.autograd.grad(output.sum(), [x, model.weight], retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(output.sum(), x, create_graph=True)


@dataclass(frozen=True, slots=True)
class Report:
    pair: Pair
    rest: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.other, self.loose = nn.Linear(2, 3), nn.Linear(2, 1), torch.ones(3, requires_grad=True)

    def forward(self, parts, times, *, target, labels, act, scale, note=None):
        y = act(self.fc(parts["a"][0].relu_() + parts["b"].second)) * scale * self.loose
        rest = {
            "masked": y.masked_fill(labels, -torch.inf),
            "times": times - 1e9,
            "other": self.other(target),
            "best": y.max(1),
            "normal": torch.distributions.Normal(y, y.exp()),
            7: [note, y.shape, y.dtype, y.detach()],
        }
        return Report(Pair(y, y.argmax()), rest)


def test_arguments_and_outputs_keep_their_shapes(client):
    model, a, b = Structured(), torch.randn(4, 2, requires_grad=True), torch.randn(4, 2, requires_grad=True)
    scale, times = torch.tensor(2.0, requires_grad=True), torch.tensor([1e9 + 0.25], dtype=torch.float64)
    options = {"target": a, "labels": torch.tensor([True, False, False]), "act": torch.tanh, "scale": scale}
    model.fc.bias.register_hook(lambda gradient: 3 * gradient)

    def run(called):
        out = called({"a": [a * 1], "b": Pair("text", b)}, times, note="hello", **options)
        rest = out.rest
        assert (type(out), type(out.pair), rest[7][:3]) == (Report, Pair, ["hello", (4, 3), torch.float32])
        assert not rest[7][3].requires_grad
        assert rest["normal"].loc is out.pair.first
        loss = rest["masked"].logsumexp(1).sum() + rest["best"].values.sum() + rest["normal"].entropy().sum()
        variables = [a, b, scale, model.loose, *model.parameters()]
        return out.pair, rest["masked"], rest["times"], torch.autograd.grad(loss, variables, allow_unused=True)

    assert_close(run(client.remote(model)), run(model))


def test_an_output_of_a_class_that_no_module_lists(client):
    class Box:
        def __init__(self, content):
            self.content = content

    class Boxing(nn.Module):
        def forward(self, x, broken=False):
            return Box(range(3) if broken else x + 1)

    box = client.remote(Boxing())(torch.zeros(()))
    assert (type(box), box.content) == (Box, 1)
    with pytest.raises(gradserve.InvalidModel, match="output/content is a range"):
        client.remote(Boxing())(torch.zeros(()), True)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_a_graph(client, context):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    local = copy.deepcopy(model)
    with context():
        x = torch.randn(5, 3)
        output = client.remote(model)(x)
        assert_close((output, model.state_dict()), (local(x), local.state_dict()))
    assert not output.requires_grad


def test_autocast_reaches_the_worker_and_a_narrow_job_leaves_constants_alone(client):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = client.remote(model)(x), model(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(it.sum(), model.weight) for it in outputs))
    model.register_buffer("constant", torch.tensor(0.1))
    client.remote(model, dtype="bfloat16")(x).sum().backward()
    assert model.constant == torch.tensor(0.1)
    assert model.bias.grad.tolist() == [4, 4]


def test_second_derivatives_against_finite_differences(client):
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 2, bias=False)), nn.Tanh()).double()
    remote, inputs = client.remote(model), (torch.randn(1, 2).double().requires_grad_(), *model.parameters())
    assert torch.autograd.gradcheck(lambda x, *_: remote(x), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: remote(x), inputs, fast_mode=True)


def test_a_gradient_penalty_between_local_layers(client):
    start, x, ids = (
        nn.ModuleList([nn.Linear(3, 4), Mixed(), nn.Linear(5, 1)]).double(),
        torch.randn(6, 3),
        torch.arange(6),
    )

    def run(wrap):
        before, model, after = layers = copy.deepcopy(start)
        given = x.double().requires_grad_()
        score = after(wrap(model)(before(given), ids % 5).sin()).sum()
        (slope,) = torch.autograd.grad(score, given, create_graph=True)
        (score + slope.square().sum()).backward()
        return given.grad, gradients(layers), layers.state_dict()

    assert_close(run(client.remote), run(lambda model: model))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_functional_hvp_works_and_a_third_order_is_refused(client, dtype):
    model = nn.Sequential(nn.Linear(3, 3, dtype=dtype), nn.Tanh())
    remote, x, v = client.remote(model), torch.randn(2, 3, dtype=dtype), torch.randn(2, 3, dtype=dtype)
    if not dtype.is_complex:
        hvp = torch.autograd.functional.hvp
        assert_close(*(hvp(lambda x, f=f: f(x).pow(3).sum(), x, v) for f in (remote, model)))

    def second(called):
        (slope,) = torch.autograd.grad(called(x).abs().pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope, x, v, create_graph=True)[0]

    x.requires_grad_()
    product = second(remote)
    assert_close(product, second(model))
    with pytest.raises(gradserve.NotDifferentiable, match="third"):
        torch.autograd.grad(product.abs().sum(), x)


class Unrepeatable(nn.Module):
    def forward(self, x):
        return x * torch.frombuffer(bytearray(os.urandom(len(x))), dtype=torch.uint8)


def test_a_forward_pass_that_cannot_be_repeated_is_an_error(client):
    output = client.remote(Unrepeatable(), isolation="fresh")(torch.ones(1000, requires_grad=True))  # keeps no graph
    with pytest.raises(gradserve.NotDifferentiable, match="another output"):
        output.square().sum().backward()


class CrashesGoingBack(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda _: ctypes.string_at(0))
        return y


def test_a_failure_there_is_an_exception_here_and_only_its_job_is_kept(client):
    model = CrashesGoingBack(2, 2)
    remote = client.remote(model, tags=["remote-failures"])
    with pytest.raises(gradserve.ModelError, match="shapes cannot be multiplied"):
        remote(torch.ones(3))
    output = remote(torch.ones(2))
    with pytest.raises(gradserve.Crashed, match="SIGSEGV"):
        output.sum().backward()
    assert model.weight.grad is None
    assert [(job.kind, job.status) for job in client.jobs(tag="remote-failures")] == [
        ("grad", "failed"),
        ("forward", "failed"),
    ]


def test_what_remote_does_not_take(client):
    with pytest.raises(gradserve.RequestError, match="loss: remote takes only"):
        client.remote(nn.Linear(2, 2), loss=F.mse_loss)
    with pytest.raises(gradserve.RequestError, match=r"needs an nn\.Module"):
        client.remote("net.pt")
    with pytest.raises(gradserve.RequestError, match="cannot await"):
        gradserve.AsyncClient(client.url).remote(nn.Linear(2, 2))


def test_a_transformer_with_labels_and_its_cache(client):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    ids = torch.randint(11, (2, 5))

    def run(called):
        first = called(ids, labels=ids)
        second = called(ids[:, :1], first.past_key_values)
        assert type(first) is transformers.modeling_outputs.CausalLMOutputWithCrossAttentions
        assert first.loss is first["loss"] is first[0]
        assert first.attentions is None
        return second.logits, torch.autograd.grad(first.loss + second.logits.square().sum(), list(model.parameters()))

    assert_close(run(client.remote(model)), run(model))


def test_the_example_finds_the_distance(client):
    distance, slope = gradient_penalty.main(client, steps=20)
    assert distance == pytest.approx(2, rel=0.25)
    assert slope == pytest.approx(1, rel=0.25)
