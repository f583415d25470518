"""Models as `save_pretrained` wrote them."""

import io
import json
import sys

import pytest
import safetensors.torch
import torch
import transformers

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.loading.formats import pretrained
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

IDS = torch.arange(12).view(2, 6)


@pytest.fixture
def host(tmp_path):
    return FolderHost(tmp_path)


@pytest.fixture
def gpt():
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def load(host, model, weights=None, config=(), encoding="utf-8", dtype=None, **fields):
    settings = model.config.to_dict() | {"architectures": [type(model).__name__], **dict(config)}
    buffer = io.BytesIO()
    torch.save(model.state_dict() if weights is None else weights, buffer)
    files = {"config": host.add(json.dumps(settings).encode(encoding)), "checkpoint": host.add(buffer.getvalue())}
    spec = {"format": "transformers", **files, **fields}
    return load_model(host.job(kind="grad", loss="model", data=[{"inline": {}}], model=spec, dtype=dtype)).module


def refusal(*arguments, **options):
    with pytest.raises(JobFailure) as caught:
        load(*arguments, **options)
    assert caught.value.code == "invalid_model"
    return f"{caught.value.message} {caught.value.hint}"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("prefix", ["", "transformer.", "module.transformer.", "_orig_mod.transformer."])
def test_a_tied_head_needs_only_the_base_models_weights(host, gpt, prefix):
    weights = {prefix + name: value for name, value in gpt.transformer.state_dict().items()}
    built = load(host, gpt, weights, {"attn_implementation": "flash_attention_2"}, "utf-16")
    assert built.lm_head.weight is built.transformer.wte.weight
    torch.testing.assert_close(built(IDS).logits, gpt(IDS).logits)


def test_the_names_in_older_checkpoints_are_read(host):
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    bert = transformers.BertForSequenceClassification(config).eval()
    torch.nn.init.normal_(bert.bert.embeddings.LayerNorm.weight)
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value
        for name, value in bert.state_dict().items()
    }
    torch.testing.assert_close(load(host, bert, weights)(IDS).logits, bert(IDS).logits)
    with pytest.warns(UserWarning, match="BertModel does not use: classifier.bias"):
        assert type(load(host, bert, weights, architecture="BertModel")) is transformers.BertModel


def test_the_checkpoints_tensors_are_adopted_and_nothing_is_drawn(host, gpt, monkeypatch):
    weights, before = gpt.state_dict(), torch.get_rng_state()
    monkeypatch.setattr(pretrained, "read_checkpoint", lambda *_: weights)
    for name, parameter in load(host, gpt).named_parameters():
        assert parameter.data_ptr() == weights[name].data_ptr()
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("extra", [1, 2, 7])
def test_a_header_without_padding_leaves_the_weights_in_one_buffer(host, gpt, extra):
    content = safetensors.torch.save(gpt.transformer.state_dict())
    end = 8 + int.from_bytes(content[:8], "little")
    unaligned = (end - 8 + extra).to_bytes(8, "little") + content[8:end] + b" " * extra + content[end:]
    built = load(host, gpt, checkpoint=host.add(unaligned))
    torch.testing.assert_close(built.state_dict(), gpt.state_dict())
    spans = sorted((it.data_ptr(), it.data_ptr() + it.nbytes) for it in built.parameters())
    assert spans[-1][1] - spans[0][0] == len(content) - end
    assert "cut off" in refusal(host, gpt, checkpoint=host.add(unaligned[:-10]))


def test_weights_beside_an_optimizer(host, gpt):
    saved = {"model": gpt.state_dict(), "optimizer": torch.optim.Adam(gpt.parameters()).state_dict(), "epoch": 2}
    torch.testing.assert_close(load(host, gpt, saved).state_dict(), gpt.state_dict())
    assert "several sets of weights: model, ema" in refusal(host, gpt, saved | {"ema": gpt.state_dict()})


def test_precision_is_the_configs_unless_the_job_sets_one(host, gpt):
    with pytest.warns(UserWarning, match="float32 weights.* were rounded to the config's bfloat16"):
        assert load(host, gpt, config={"dtype": "bfloat16"}).dtype == torch.bfloat16
    wide = load(host, gpt, config={"dtype": "bfloat16"}, dtype="float64")
    assert wide.lm_head.weight.equal(gpt.lm_head.weight.double())
    assert load(host, gpt.half()).dtype == torch.float16


def test_weights_that_do_not_fit_are_named(host, gpt, monkeypatch):
    weights = {name: value for name, value in gpt.state_dict().items() if "wpe" not in name}
    assert "lacks 1 of the weights of GPT2LMHeadModel: transformer.wpe.weight" in refusal(host, gpt, weights)
    assert "score.weight" in refusal(host, gpt, architecture="GPT2ForSequenceClassification")
    assert "[8, 8] in the checkpoint and [9, 8] by the config" in refusal(host, gpt, config={"n_positions": 9})
    monkeypatch.setattr(type(gpt), "_keys_to_ignore_on_load_missing", ["wpe"])
    with pytest.warns(UserWarning, match="drew values that are not in the checkpoint"):
        load(host, gpt, weights)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "remote code"),
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}, "remote code"),
        ({"model_type": "gpt-99"}, "does not know the model_type 'gpt-99'"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": None}, "GPT2LMHeadModel"),
        ({"architectures": ["pipeline_of_mine"]}, "no model class pipeline_of_mine"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized"),
        ({"n_head": 3}, "divisible"),
    ],
)
def test_a_config_that_cannot_be_built_is_explained(host, gpt, config, words):
    assert words in refusal(host, gpt, config=config)


def test_remote_code_that_the_library_has_since_adopted_is_not_needed(host, gpt):
    with pytest.warns(UserWarning, match="the library's own GPT2LMHeadModel"):
        load(host, gpt, config={"auto_map": {"AutoModelForCausalLM": "mine.GPT2LMHeadModel"}})


def test_a_worker_without_the_library_says_so(host, gpt, monkeypatch):
    config = host.add(gpt.config.to_json_string())
    monkeypatch.setitem(sys.modules, "transformers", None)
    spec = {"format": "transformers", "config": config, "checkpoint": config}
    with pytest.raises(JobFailure, match="transformers") as caught:
        load_model(host.job(kind="grad", loss="model", data=[{"inline": {}}], model=spec))
    assert "install" in caught.value.hint.lower()


def test_one_half_precision_is_not_the_other(host, gpt):
    with pytest.warns(UserWarning, match=r'float16 weights.* bfloat16\. Pass dtype="float32"'):
        load(host, gpt.half(), config={"dtype": "bfloat16"})


@pytest.mark.parametrize(
    ("change", "words"), [(lambda it: it.to(torch.int8), "quantized"), (lambda it: it.to("meta"), "meta device")]
)
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_weight_without_its_values_is_refused(host, gpt, prefix, change, words):
    weights = {prefix + name: value for name, value in gpt.transformer.state_dict().items()}
    weights[f"{prefix}wpe.weight"] = change(weights[f"{prefix}wpe.weight"])
    assert words in refusal(host, gpt, weights)


def test_rounding_is_noticed_though_one_layer_keeps_its_precision(host, gpt, monkeypatch):
    monkeypatch.setattr(type(gpt), "_keep_in_fp32_modules", ["ln_f"])
    with pytest.warns(UserWarning, match="float32 weights.* were rounded to the config's float16"):
        built = load(host, gpt, config={"dtype": "float16"})
    assert built.transformer.ln_f.weight.dtype == torch.float32


def test_weights_beside_a_loss(host, gpt):
    saved = {"model_state_dict": gpt.state_dict(), "loss": torch.tensor(0.5)}
    torch.testing.assert_close(load(host, gpt, saved).state_dict(), gpt.state_dict())
