"""Which jobs may share a process."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from gradserve_common.wire.calls.call import ModelCall
from gradserve_common.wire.modules import pack
from gradserve_worker.sandbox.process.own_code import has_own_code
from tests.folder_host import FolderHost

SMALL = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}


class Own(nn.Linear):
    def forward(self, x):
        return x


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def holding(value):
    model = nn.Linear(2, 2)
    model.held = value
    return model


def packed(host, model):
    made = pack(model, {})
    files = {"structure": host.add(made.structure), "source": host.add(made.source)}
    return {"format": "module", "version": made.version, "checkpoint": host.add(b""), **files}


def saved(host, model):
    torch.save(model, file := io.BytesIO())
    return {"format": "pickle", "checkpoint": host.add(file.getvalue())}


def judged(host, model, **fields):
    job = host.job(kind="grad", model=model, data=[host.add(b"")], **{"loss": "sum"} | fields)
    return has_own_code(job.request, host.open)


@pytest.mark.parametrize("send", [packed, saved])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.LSTM(2, 2)), False),
        (lambda: nn.TransformerEncoderLayer(4, 2, activation=F.gelu), False),
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), False),
        (lambda: holding([torch.tanh, torch.float64, functools.partial(F.gelu, approximate="tanh"), {1}]), False),
        (lambda: ModelCall(nn.Linear(2, 2), (torch.ones(2),), {"flag": True}), False),
        (lambda: transformers.BertModel(transformers.BertConfig(vocab_size=4, **SMALL)), False),
        (lambda: transformers.LlamaModel(transformers.LlamaConfig(vocab_size=4, **SMALL)), False),
        (lambda: Own(2, 2), True),
        (lambda: holding(torch.set_default_dtype), True),
        (lambda: holding(Reduces(setattr, (nn.Tanh, "forward", nn.Identity.forward))), True),
        (lambda: holding(Reduces(nn.modules.module.register_module_forward_hook, (F.relu,))), True),
        (lambda: holding(Reduces(getattr, (nn.Tanh, "__dict__"))), True),
    ],
)
def test_a_pickle_is_code_unless_it_only_puts_layers_together(tmp_path, send, make, expected):
    host = FolderHost(tmp_path)
    assert judged(host, send(host, make())) is expected


def test_a_pickle_that_gives_a_librarys_class_state_is_code(tmp_path):
    host = FolderHost(tmp_path)
    structure = b"ctorch.nn\nTanh\n(N(Vforward\nNdtb."
    assert judged(host, packed(host, nn.Tanh()) | {"structure": host.add(structure)})


def test_a_loss_in_a_file_is_code_whatever_the_model(tmp_path):
    host = FolderHost(tmp_path)
    for model in (packed(host, nn.Tanh()), {"format": "layers", "layers": [{"type": "Tanh"}]}):
        assert not judged(host, model)
        assert judged(host, model, loss={"name": "loss", "source": host.add("")})
