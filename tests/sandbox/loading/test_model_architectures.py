"""A folder that `save_pretrained` wrote gives the model that `from_pretrained` gives."""

import json
import math
import random

import pytest
import torch
import transformers

from gradserve import RequestError
from gradserve._request.model_files import WEIGHTS, shard_paths
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

IDS = torch.arange(8).view(2, 4) + 3
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, WORDS = {"input_ids": IDS, "labels": IDS}, {"vocab_size": 12, **SIZES}
IMAGES, PATCHES = {"pixel_values": torch.linspace(0, 1, 96).view(2, 3, 4, 4)}, {"image_size": 4, "patch_size": 2}
STATES = {"num_heads": 4, "head_dim": 4, "n_groups": 1, "state_size": 4, "chunk_size": 4}
MODELS = {
    "Mamba2ForCausalLM": ({"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, **STATES}, TEXT),
    "MixtralForCausalLM": ({**WORDS, "num_key_value_heads": 1, "num_local_experts": 3}, TEXT),
    "T5ForConditionalGeneration": (
        {"vocab_size": 12, "d_model": 8, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
        TEXT,
    ),
    "ViTForImageClassification": ({**SIZES, **PATCHES}, IMAGES),
    "CLIPModel": ({"text_config": WORDS, "vision_config": SIZES | PATCHES}, {"input_ids": IDS, **IMAGES}),
}


def save(name, folder, dtype=torch.float32, **options):
    cls = getattr(transformers, name)
    cls(cls.config_class(**MODELS[name][0])).to(dtype).save_pretrained(folder / "model", **options)
    return folder / "model"


def load(folder, **fields):
    host = FolderHost(folder.parent)
    shards = [host.add(path.read_bytes()) for path in shard_paths(folder, WEIGHTS)]
    files = {"config": host.add((folder / "config.json").read_bytes()), "checkpoint": {"shards": shards}}
    if (generation := folder / "generation_config.json").exists():
        files["generation_config"] = host.add(generation.read_bytes())
    spec = {"format": "transformers", **files, **fields}
    return load_model(host.job(kind="grad", loss="model", data=[{"inline": {}}], model=spec)).module


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_loads_as_the_library_loads_it(name, tmp_path):
    choose = random.Random(name).choice
    folder = save(name, tmp_path, choose([torch.float32, torch.bfloat16]), max_shard_size=choose(["1KB", "1GB"]))
    built, expected = load(folder), getattr(transformers, name).from_pretrained(folder, experts_implementation="eager")
    torch.testing.assert_close(built.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(built(**MODELS[name][1])[0], expected(**MODELS[name][1])[0])
    assert getattr(built.config, "time_step_limit", [math.inf])[-1] == math.inf


@pytest.mark.filterwarnings("ignore")
def test_one_tower_of_a_composite(tmp_path):
    folder = save("CLIPModel", tmp_path)
    built, expected = load(folder, architecture="CLIPTextModel"), transformers.CLIPTextModel.from_pretrained(folder)
    torch.testing.assert_close(built(IDS)[0], expected(IDS)[0])


def test_the_config_may_name_the_weights_and_the_attention(tmp_path):
    folder = save("MixtralForCausalLM", tmp_path)
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    (folder / "model.safetensors").write_text("not these")
    edit_config(folder, transformers_weights="other.safetensors", attn_implementation="eager")
    assert load(folder).config._attn_implementation == "eager"
    edit_config(folder, transformers_weights="../other.safetensors")
    with pytest.raises(RequestError, match="outside its folder"):
        shard_paths(folder, WEIGHTS)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_goes_by_the_saved_settings(tmp_path, file):
    folder = save("MixtralForCausalLM", tmp_path)
    settings = {"min_length": 7, "max_length": 7, "repetition_penalty": 9.0}
    if file == "config.json":
        (folder / "generation_config.json").unlink()
        edit_config(folder, **settings)
    else:
        (folder / file).write_text(json.dumps(settings))
    expected = transformers.MixtralForCausalLM.from_pretrained(folder, experts_implementation="eager").generate(IDS)
    assert expected.shape == (2, 7)
    assert load(folder).generate(IDS).equal(expected)


def test_an_adapter_beside_the_model_is_not_left_out(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(RequestError, match="PEFT adapter beside"):
        shard_paths(tmp_path, WEIGHTS)
