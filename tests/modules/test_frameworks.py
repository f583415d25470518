"""Lightning and Hugging Face models, as they are in the middle of someone's work."""

import lightning
import peft
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gradserve
import gradserve_curvature
from gradserve_common.wire.modules import pack
from tests.curvature.sample_oracle import rows
from tests.modules.oracle import check, gradient

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = torch.arange(12).view(2, 6) % 7 + 1
UNLABELLED = {"input_ids": IDS, "attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).long()}
TOKENS = {**UNLABELLED, "labels": IDS}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_lightning_module_sends_itself_in_the_middle_of_fit(client, tmp_path):
    data, results = TensorDataset(torch.randn(8, 4), torch.arange(8) % 3), []

    class Annealed(lightning.LightningModule):
        def __init__(self, gain, settings):
            super().__init__()
            self.save_hyperparameters()
            self.fc, self.accuracy = nn.Linear(4, 3), torchmetrics.Accuracy("multiclass", num_classes=3)

        def forward(self, x):
            progress = self.global_step / self.trainer.estimated_stepping_batches
            return self.fc(x.to(self.device)) * self.hparams.gain * (1 + self.current_epoch + progress)

        def training_step(self, batch, index):
            self.latest = self(batch[0])
            loss = F.cross_entropy(self.latest, batch[1])
            self.accuracy(self.latest, batch[1])
            self.log("loss", loss)
            self.log_dict({"accuracy": self.accuracy})
            self.logger.log_metrics({"rows": len(batch[0])})
            return loss

        def on_train_batch_start(self, batch, index):
            if (self.current_epoch, index) == (1, 1):
                results.append(self.measure(batch))
                assert all(tensor is not data.tensors[0] for tensor in pack(self, {}).tensors.values())
                with pytest.raises(gradserve.JobError, match=r"The Trainer does not travel.*`optimizers`"):
                    client.grad(self, batch, objective=lambda model, batch: model.trainer.optimizers)

        def measure(self, batch):
            result = client.grad(self, batch, objective=lambda model, batch: model.training_step(batch, 0))
            return result, gradient(self, F.cross_entropy(self(batch[0]), batch[1]))

        def train_dataloader(self):
            return DataLoader(data, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=CSVLogger(tmp_path),
        default_root_dir=tmp_path,
        enable_model_summary=False,
    )
    trainer.fit(Annealed(0.5, {"device": "cuda"}))
    ((result, expected),) = results
    torch.testing.assert_close(result.grad, expected)
    assert not [warning for warning in result.warnings if "log" in warning]


def gpt2():
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def hidden(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss + output.hidden_states[1].sin().sum()


@pytest.mark.parametrize("called_before", [False, True])
def test_hidden_states(client, called_before):
    model = gpt2()
    if called_before:
        model(IDS, output_hidden_states=True)
    check(client, model, transformers.BatchEncoding(TOKENS), hidden)


def test_packing_copies_no_weight():
    model = gpt2()
    held = pack(model, {}).tensors
    assert all(held[name] is parameter for name, parameter in model.named_parameters())
    assert "lm_head.weight" not in held


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))


def own_loss(model):
    """Hugging Face's, on the tokens that are not padding."""
    return model(**TOKENS | {"labels": IDS.masked_fill(TOKENS["attention_mask"] == 0, -100)}).loss


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)).eval()


def with_prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()


def test_lora_goes_as_it_is(client):
    model = with_lora(gpt2())
    result = client.grad(model, UNLABELLED, loss="causal_lm")
    assert result.loss == pytest.approx(own_loss(model).item())
    assert all("lora_" in name for name in result.grad)
    torch.testing.assert_close(result.grad, gradient(model, own_loss(model)))


@pytest.mark.parametrize("build", [gpt2, llama])
def test_each_texts_gradient_is_exact(build):
    model = build().double().eval()
    texts = [ids[mask == 1][None] for ids, mask in zip(IDS, TOKENS["attention_mask"], strict=True)]
    gradients = rows([F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]) for ids in texts], model)
    result = gradserve_curvature.attribution(
        gradserve_curvature.DataLoss(model, UNLABELLED, "causal_lm"), UNLABELLED, method="dot"
    )
    # Llama's norms compute in float32.
    torch.testing.assert_close(result.scores, gradients @ gradients.T, rtol=1e-9 if build is gpt2 else 1e-5, atol=0)


def test_the_tokens_behind_a_text_are_drawn(client):
    class Letters:
        def decode(self, tokens):
            return " ".join(f"<{'abcdefgh'[token]}>" for token in tokens)

    result = client.attribution(with_lora(gpt2()), UNLABELLED, queries=UNLABELLED, loss="causal_lm", per="token")
    assert result.labels.tolist() == [[-100, 2, 3, 4, 5, 6], [-100, 1, 2, 3, -100, -100]]
    assert torch.equal(result.scores != 0, (result.labels >= 0).expand(2, 2, 6))
    assert "&lt;g&gt;" in result.plot(tokenizer=Letters())._repr_svg_()


@pytest.mark.parametrize("adapted", [with_lora, with_prompt])
def test_causal_lm_is_the_models_own_loss(adapted):
    model = adapted(llama())
    result = gradserve_curvature.gradient(gradserve_curvature.DataLoss(model, UNLABELLED, "causal_lm"))
    torch.testing.assert_close(result.params, gradient(model, own_loss(model)))


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

    def __init__(self, gain=2.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = gain


class OwnLlama(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, **batch):
        output = super().forward(**batch)
        output.loss = output.loss * self.config.gain
        return output


def own_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return OwnLlama(OwnConfig(3.0, vocab_size=8, **sizes)).eval()


def test_a_subclass_with_its_own_config_and_checkpointing(client):
    model = own_llama().train()
    model.gradient_checkpointing_enable()
    check(client, model, TOKENS, lambda model, batch: model(**batch).loss)


def test_patched_attention_holds_for_its_own_job_only(client, monkeypatch):
    model = own_llama()
    with monkeypatch.context() as patch:
        patch.setattr(transformers.models.llama.modeling_llama, "rotate_half", lambda x: x * 50)
        patch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: self.up_proj(x))
        patched = check(client, model, TOKENS, hidden)
    assert check(client, model, TOKENS, hidden).loss != patched.loss
