"""Published models, sent live and as folders, against plain autograd in this process."""

from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache

import pytest
import scipy.sparse.linalg
import torch
import transformers
from huggingface_hub import snapshot_download

TEXTS = [
    ["The cat sat on the mat.", "Rain again"],
    ["Nobody expected a film this dull, or this long."],
    ["Yes sir", "A fine day out", "It works well"],
]
GERMAN = [
    ["Die Katze saß auf der Matte.", "Wieder Regen"],
    ["Ein langweiliger Film."],
    ["Ja", "Ein schöner Tag im Freien", "Es geht"],
]


def causal(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")

    def batch(texts, _):
        encoded = tokenizer(texts, padding=True, return_tensors="pt")
        encoded["labels"] = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        return encoded

    return batch


def sentiment(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def batch(texts, _):
        labels = torch.tensor([len(text) % 2 for text in texts])
        return {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": labels}

    return batch


def translation(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def batch(texts, targets):
        encoded = tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")
        encoded["labels"][encoded.labels == tokenizer.pad_token_id] = -100
        return encoded

    return batch


def pictures(_):
    def picture(text):
        return torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(sum(text.encode())))

    def batch(texts, _):
        return {"pixel_values": torch.stack([*map(picture, texts)]), "labels": torch.tensor([*map(len, texts)])}

    return batch


# Each model's class, what makes its batches, and the parameters for `eigen`.
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", causal, "transformer.h.5.ln_1.*"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "AutoModelForSequenceClassification",
        sentiment,
        "distilbert.transformer.layer.5.attention.*.bias",
    ),
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        pictures,
        "resnet.encoder.stages.3.layers.2.*.normalization.*",
    ),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", translation, "decoder.block.5.*.layer_norm.weight"),
}


@dataclass
class Case:
    folder: str
    live: torch.nn.Module  # as a user loads it
    plain: torch.nn.Module  # with attention written out, which autograd differentiates twice
    batches: list  # ragged
    whole: dict  # the same samples as one batch
    few: str

    def gradient(self, pattern="*"):
        parameters = {name: it for name, it in self.plain.named_parameters() if fnmatch(name, pattern)}
        loss = self.plain(**self.whole).loss
        return loss.item(), parameters, torch.autograd.grad(loss, [*parameters.values()], create_graph=True)


@cache
def case_of(name):
    auto, make, few = MODELS[name]
    folder = snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"], ignore_patterns="*/*"
    )
    load, batch = getattr(transformers, auto).from_pretrained, make(folder)
    whole = batch(*([text for texts in side for text in texts] for side in (TEXTS, GERMAN)))
    return Case(
        folder, load(folder), load(folder, attn_implementation="eager"), [*map(batch, TEXTS, GERMAN)], whole, few
    )


def assert_near(found, names, expected, tolerance):
    assert list(found) == list(names)
    errors = torch.stack([(found[name] - it.detach()).norm() for name, it in zip(names, expected, strict=True)])
    sizes = torch.stack([it.detach().norm() for it in expected])
    assert errors.norm() <= tolerance * sizes.norm()
    assert (errors <= 10 * tolerance * sizes + 1e-6 * sizes.norm()).all()  # no tensor hides behind a larger one


def check_hvp(client, case, form, pattern):
    _, parameters, gradient = case.gradient(pattern)
    generator = torch.Generator().manual_seed(0)
    vector = {name: torch.randn(it.shape, generator=generator) for name, it in parameters.items()}
    result = client.hvp(getattr(case, form), case.batches, vector=vector, loss="model", params=pattern)
    expected = torch.autograd.grad(gradient, [*parameters.values()], [*vector.values()])
    assert_near(result.hvp, parameters, expected, 1e-3)
    assert result.warnings == []


def test_distilgpt2_from_its_folder(client):
    check_hvp(client, case_of("distilbert/distilgpt2"), "folder", "transformer.h.5.*")


@pytest.mark.pretrained
@pytest.mark.timeout(600)
@pytest.mark.parametrize("form", ["live", "folder"])
@pytest.mark.parametrize("name", MODELS)
class TestPublishedModels:
    def test_grad(self, client, name, form):
        case = case_of(name)
        loss, parameters, gradient = case.gradient()
        result = client.grad(getattr(case, form), case.batches, loss="model")
        assert result.loss == pytest.approx(loss, rel=1e-5)
        assert_near(result.grad, parameters, gradient, 1e-4)
        assert result.warnings == []

    def test_hvp(self, client, name, form):
        check_hvp(client, case_of(name), form, "*")

    def test_eigen(self, client, name, form):
        case = case_of(name)
        result = client.eigen(getattr(case, form), case.batches, loss="model", params=case.few, k=2)
        assert result.eigenvalues == pytest.approx(top_eigenvalues(name), rel=1e-3)


@cache
def top_eigenvalues(name):
    _, parameters, gradient = case_of(name).gradient(case_of(name).few)
    flat = torch.cat([it.flatten() for it in gradient])

    def product(vector):
        parts = torch.autograd.grad(flat, [*parameters.values()], torch.tensor(vector).float(), retain_graph=True)
        return torch.cat([it.flatten() for it in parts]).double().numpy()

    hessian = scipy.sparse.linalg.LinearOperator((len(flat), len(flat)), product, dtype=float)
    start = torch.randn(len(flat), generator=torch.Generator().manual_seed(0)).numpy()
    return sorted(scipy.sparse.linalg.eigsh(hessian, 2, which="LA", tol=1e-5, v0=start)[0], reverse=True)
