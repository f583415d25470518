"""An error inside a library's layer names the layer and what it was given, and its hint says what does not fit."""

import pytest
import torch
import transformers
from torch import nn

import gradserve

X = torch.ones(3, 4)
MISMATCHED = nn.Sequential(nn.Linear(4, 8), nn.Linear(6, 2))
SECOND_LAYER = (
    "in layer 1, Linear(in_features=6, out_features=2, bias=True), which was given a float32 tensor of shape (3, 8)."
)


class Then(nn.Module):
    """Gives its layer what `prepare` makes of 24 numbers that have been through a weight."""

    def __init__(self, layer, prepare):
        super().__init__()
        self.first, self.blocks, self.prepare = nn.Linear(4, 8), nn.ModuleDict({"last": layer}), prepare

    def forward(self, x):
        prepared = self.prepare(self.first(x))
        return self.blocks["last"](**prepared) if isinstance(prepared, dict) else self.blocks["last"](prepared)


def shaped(*shape):
    return lambda h: h.view(shape)


def attending(**masks):
    return lambda h: dict.fromkeys(("query", "key", "value"), h.view(3, 2, 4)) | masks


def error_of(call, *arguments, expected=gradserve.ModelError, **fields):
    with pytest.raises(expected) as caught:
        call(*arguments, **fields)
    return caught.value


@pytest.mark.parametrize("sent_as", ["module", "layers", "pickle"])
def test_the_layer_and_its_shapes_are_named_with_no_line_of_the_users(client, tmp_path, sent_as):
    torch.save(MISMATCHED, tmp_path / "model.pt")
    model = {
        "module": MISMATCHED,
        "layers": gradserve.Layers([{"type": "Linear", "args": [4, 8]}, {"type": "Linear", "args": [6, 2]}]),
        "pickle": gradserve.Pickled(tmp_path / "model.pt"),
    }[sent_as]
    error = error_of(client.grad, model, X, loss="sum")
    assert error.message.endswith(SECOND_LAYER)
    assert error.hint == (
        "Layer 1 takes 6 features on the last axis of its input, and was given 8. Build it with in_features=8, or "
        "change what comes before it to give 6."
    )
    inputs = {"input": {"shape": [3, 8], "dtype": "float32"}}
    assert error.details == {"exception": "RuntimeError", "layer": "1", "layer_type": "Linear", "inputs": inputs}
    assert error.where is None


@pytest.mark.parametrize(
    "run",
    [
        lambda client: client.eigen(MISMATCHED, (X, X[:, :2]), loss="mse"),
        lambda client: client.check(MISMATCHED, X),
        lambda client: client.jacobian(MISMATCHED, X),
        lambda client: client.remote(MISMATCHED)(X),
        lambda client: client.grad(MISMATCHED, X, objective=lambda model, x: model[1](model[0](x)).sum()),
        lambda client: client.grad(MISMATCHED, X, objective=lambda model, x: model[1].forward(model[0](x)).sum()),
    ],
    ids=["eigen", "check", "jacobian", "remote", "an objective", "forward itself"],
)
def test_the_name_is_the_models_own_however_the_layer_is_reached(client, run):
    assert error_of(run, client).message.endswith(SECOND_LAYER)


@pytest.mark.parametrize(
    ("layer", "prepare", "given", "hint"),
    [
        (nn.Linear(8, 2), shaped(3, 2, 4), "(3, 2, 4)", "Put nn.Flatten() before it"),
        (nn.Linear(8, 2), lambda h: h.double(), "float64 tensor", "has float32 weights, and was given float64"),
        (nn.Linear(8, 2), lambda h: (h, None), "a tuple of (a float32", "takes one tensor, and was given a tuple of 2"),
        (nn.Conv2d(3, 2, 1), shaped(1, 2, 4, 3), "(1, 2, 4, 3)", "on axis 1, and was given 2. If the channels are on"),
        (nn.Conv2d(1, 2, 1), shaped(3, 2, 4), "(3, 2, 4)", "add channels with .unsqueeze(1)"),
        (nn.Conv2d(1, 2, 1), shaped(3, 8), "(3, 8)", "takes 3 or 4 axes, and was given 2"),
        (
            nn.Conv1d(2, 2, 4, dilation=2, padding=1),
            shaped(3, 2, 4),
            "(3, 2, 4)",
            "spans (7,), and its input is only (6,)",
        ),
        (nn.ConvTranspose1d(5, 2, 1), shaped(3, 2, 4), "(3, 2, 4)", "Build it with in_channels=2"),
        (nn.BatchNorm1d(6), shaped(3, 8), "(3, 8)", "Build it with num_features=8"),
        (nn.BatchNorm1d(24), shaped(1, 24), "(1, 24)", "at least two samples in each batch"),
        (nn.BatchNorm2d(8), shaped(3, 8), "(3, 8)", "takes 4 axes, and was given 2"),
        (nn.GroupNorm(2, 6), shaped(3, 8), "(3, 8)", "Build it with num_channels=8"),
        (nn.LayerNorm(6), shaped(3, 8), "(3, 8)", "Build it with normalized_shape=(8,)"),
        (nn.Embedding(5, 2), lambda h: torch.arange(7), "int64 tensor of shape (7,)", "indices from 0 to 6"),
        (nn.Embedding(5, 2), shaped(3, 8), "float32 tensor", "takes indices in int64 or int32"),
        (nn.LSTM(6, 2), shaped(3, 2, 4), "(3, 2, 4)", "Build it with input_size=4"),
        (nn.MultiheadAttention(8, 2), attending(), "(3, 2, 4) as key", "Build it with embed_dim=4"),
        (
            nn.MultiheadAttention(4, 2),
            attending(key_padding_mask=torch.zeros(3, 2, dtype=torch.bool)),
            "bool tensor of shape (3, 2) as key_padding_mask",
            "in the shape (2, 3), and was given (3, 2). With batch_first=False, it reads axis 1 as the samples",
        ),
        (nn.Unflatten(1, (3, 3)), shaped(3, 8), "(3, 8)", "Compare what Unflatten was given with how it was built"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_each_kind_of_layer_is_told_what_does_not_fit(client, layer, prepare, given, hint):
    error = error_of(client.grad, Then(layer, prepare), X, loss="sum")
    about_layer = error.message.partition(f"in layer blocks.last, {type(layer).__name__}")[2]
    assert given in about_layer.partition("which was given")[2]
    assert hint in error.hint
    assert "self.blocks" in error.where["code"]


def test_the_innermost_of_nested_library_layers_is_named(client):
    block = nn.TransformerEncoderLayer(4, 2, 8)
    block.linear2 = nn.Linear(7, 4)
    error = error_of(
        client.grad, nn.Sequential(nn.TransformerEncoder(block, 2, enable_nested_tensor=False)), X, loss="sum"
    )
    assert error.details["layer"] == "0.layers.0.linear2"
    assert error.details["inputs"]["input"]["shape"] == [3, 8]


class OverChannels(nn.LayerNorm):
    def forward(self, x):
        raise ValueError("x" * 5000)


def test_a_layer_of_the_users_is_named_and_not_held_to_torchs_rules(client):
    error = error_of(client.grad, Then(OverChannels(6), shaped(3, 8)), X, loss="sum")
    assert "in layer blocks.last, OverChannels" in error.message
    assert "normalized_shape" not in error.hint


def test_a_batch_that_the_first_layer_refuses_is_told_why(client):
    error = error_of(client.grad, MISMATCHED, torch.ones(3, 5), loss="sum", expected=gradserve.InvalidData)
    assert error.hint.startswith("Layer 0 takes 4 features on the last axis of its input, and was given 5. Check the")


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "max_position_embeddings": 4}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.BertForSequenceClassification(config)


def gpt():
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 20, "n_positions": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


@pytest.mark.parametrize(
    ("build", "length", "labels", "where", "hint"),
    [
        (gpt, 6, [[0] * 6] * 2, "layer transformer.wpe, Embedding(4, 8)", "cut each sequence to 4"),
        (bert, 6, [0, 1], "layer bert.embeddings, BertEmbeddings", "has 4 positions, and was given sequences of 6"),
        (bert, 3, [0, 2], "CrossEntropyLoss", "classes 0 to 1, and was given labels from 0 to 2"),
    ],
)
def test_a_hugging_face_model_names_its_layer(client, build, length, labels, where, hint):
    batch = {"input_ids": torch.ones(2, length, dtype=torch.int64), "labels": torch.tensor(labels)}
    error = error_of(client.grad, build(), batch, loss="model")
    assert f"That was in {where}" in error.message
    assert hint in error.hint
