"""Models that come as a pickle, or as a list of layers."""

import io
import pickle
import sys
import types
import zipfile
from collections import OrderedDict

import pytest
import torch
from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.loading.code.forgetting import forget_user_code
from gradserve_worker.sandbox.loading.model import load_model
from tests.folder_host import FolderHost

NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.device = nn.Linear(3, 2), nn.Dropout(), torch.device("cuda")
        self.kinds = {"a set, which pickle names as Python 2 did"}

    def forward(self, x):
        return self.drop(self.fc(x)).sin()
"""
X = torch.linspace(-1, 1, 12).view(4, 3)


@pytest.fixture
def host(tmp_path):
    yield FolderHost(tmp_path)
    forget_user_code()


def load(host, model, **fields):
    return load_model(host.job(kind="grad", loss="sum", data=[{"inline": {}}], model=model, **fields)).module


def refusal(host, model):
    with pytest.raises(JobFailure) as caught:
        load(host, model)
    assert caught.value.code == "invalid_model"
    return f"{caught.value.message} {caught.value.hint}"


def saved(thing, **options):
    buffer = io.BytesIO()
    torch.save(thing, buffer, **options)
    return buffer.getvalue()


def pickled(module="__main__", wrap=lambda net: net, **options):
    """A Net that was saved where its class lay in `module`, and what it makes of X."""
    with pytest.MonkeyPatch.context() as patch:
        for name in {module.partition(".")[0], module}:
            patch.setitem(sys.modules, name, types.ModuleType(name))
        exec(NET, vars(sys.modules[module]))
        net = sys.modules[module].Net()
        return saved(wrap(net), **options), net.fc(X).sin()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def as_pickle(host, content, source=None, **fields):
    return {"format": "pickle", "checkpoint": host.add(content), "source": source and host.add(source), **fields}


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("__main__", NET),
        ("my_net", NET),
        ("nets.small", NET),
        ("__main__", zipped({"train.py": NET.encode("utf-16"), "other.py": ""})),
        ("nets.small", zipped({"repo/nets/small.py": NET, "repo/nets/large.py": NET.replace("sin", "cos")})),
    ],
    ids=["script", "module", "submodule", "script in a zip", "package"],
)
def test_a_pickles_classes_come_from_its_source(host, module, source):
    content, expected = pickled(module)
    net = load(host, as_pickle(host, content, source))
    torch.testing.assert_close(net(X), expected)
    assert net.device == torch.device("cpu")


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize(
    "how",
    [
        {"_use_new_zipfile_serialization": False},
        {"pickle_protocol": 4},
        {"wrap": nn.DataParallel},
        {"wrap": lambda net: torch.compile(net, backend="eager")},
        {"wrap": lambda net: {"model": net, "criterion": nn.MSELoss(), "optimizer": torch.optim.SGD(net.parameters())}},
    ],
    ids=["old format", "protocol 4", "DataParallel", "compiled", "in a dict"],
)
def test_pickles_as_people_save_them(host, how):
    content, expected = pickled(**how)
    torch.testing.assert_close(load(host, as_pickle(host, content, NET), dtype="float64")(X.double()).float(), expected)


def test_a_pickle_whose_storages_are_tagged_cuda(host, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
    content, expected = pickled()
    assert b"cuda:1" in content
    torch.testing.assert_close(load(host, as_pickle(host, content, NET))(X), expected)


def test_one_of_several_pickled_models_is_picked(host):
    models = {"model": nn.Linear(3, 2), "ema": nn.Linear(3, 2)}
    assert "several models: model, ema" in refusal(host, as_pickle(host, saved(models)))
    assert "no model under 'best'" in refusal(host, as_pickle(host, saved(models), checkpoint_key="best"))
    assert load(host, as_pickle(host, saved(models), checkpoint_key="ema")).weight.equal(models["ema"].weight)


def test_a_class_from_a_file_of_another_name_is_used_with_a_warning(host):
    model = as_pickle(host, pickled("my_net")[0], NET)
    model["source"]["name"] = "renamed.py"
    with pytest.warns(UserWarning, match=r"my_net\.Net; renamed\.Net was used"):
        load(host, model)


def test_what_is_wrong_with_a_pickle_is_named(host):
    content, weights = pickled()[0], nn.Linear(3, 2).state_dict()
    assert "needs Net from the script that saved it, and no source" in refusal(host, as_pickle(host, content))
    assert "It defines Other" in refusal(host, as_pickle(host, content, "class Other: pass"))
    assert "If nets is a library" in refusal(host, as_pickle(host, pickled("nets.small")[0]))
    assert "cut off" in refusal(host, as_pickle(host, content[:-100], NET))
    assert "not written by torch.save" in refusal(host, as_pickle(host, pickle.dumps(nn.Tanh())))
    assert "Git LFS" in refusal(host, as_pickle(host, "version https://git-lfs.github.com/spec/v1"))
    assert "format 'source'" in refusal(host, as_pickle(host, saved(weights)))
    assert "weights alone" in refusal(host, {"format": "pickle", "checkpoint": host.add_tensors(weights)})


def test_layers_build_what_the_same_calls_build(host):
    encoder = {"type": "TransformerEncoderLayer", "args": [4, 2, 8], "kwargs": {"batch_first": True}}
    layers = [
        {"type": "Sequential", "name": "stem", "layers": [{"type": "LazyLinear", "args": [8]}, {"type": "nn.Tanh"}]},
        {"type": "torch.nn.Unflatten", "args": [1, [2, 4]]},
        {"type": "TransformerEncoder", "args": [encoder, 2]},
        {"type": "Linear", "args": [4, 1], "kwargs": {"bias": False, "dtype": "float32", "device": "cuda"}},
    ]
    parts = {
        "stem": nn.Sequential(nn.Linear(3, 8), nn.Tanh()),
        "1": nn.Unflatten(1, (2, 4)),
        "2": nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
        "3": nn.Linear(4, 1, bias=False),
    }
    expected = nn.Sequential(OrderedDict(parts)).eval()
    built = load(host, {"format": "layers", "layers": layers, "checkpoint": host.add(saved(expected.state_dict()))})
    torch.testing.assert_close(built(X), expected(X))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"type": "conv2D"}, "Did you mean Conv2d"),
        ({"type": "Parameter"}, "not a module of torch.nn"),
        ({"type": "init.zeros_"}, "not a module of torch.nn"),
        ({"type": "ModuleList", "layers": []}, "cannot be called"),
        ({"type": "Linear", "layers": []}, "has no `layers`"),
        ({"type": "Linear", "args": [3]}, "Linear(in_features, out_features"),
        ({"type": "Linear", "args": [{"size": 3}]}, "args[0] is an object, but not a layer"),
        ({"type": "Tanh", "name": "0"}, "that name is taken"),
        ({"type": "Sequential", "layers": [{"type": "Relu"}]}, "model.layers[1].layers[0] has type 'Relu'"),
        ({"type": "LazyLinear", "args": [3]}, "1.weight has no values"),
    ],
)
def test_a_wrong_layer_is_named(host, layer, words):
    assert words in refusal(host, {"format": "layers", "layers": [{"type": "ReLU"}, layer]})


def test_a_whole_model_in_place_of_weights_gives_its_weights(host):
    whole = nn.Sequential(nn.Linear(3, 2))
    model = {"format": "layers", "layers": [{"type": "Linear", "args": [3, 2]}], "checkpoint": host.add(saved(whole))}
    torch.testing.assert_close(load(host, model)(X), whole(X))
