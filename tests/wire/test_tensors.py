import json

import numpy as np
import pytest
import safetensors.torch
import torch

from gradserve_common.protocol.tensorfile import TensorFileError, in_standard_types
from gradserve_common.wire import tensors
from gradserve_common.wire.trees import Unsendable

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn".split()  # noqa: SIM905
EVERY_KIND = {name: torch.arange(3).to(getattr(torch, name)) for name in DTYPES}
EVERY_KIND |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}


def encoded(tree):
    return b"".join(bytes(piece) for piece in tensors.encode(tree))


def described(flat):
    return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in flat.items()}


def test_the_library_reads_what_we_write():
    assert described(safetensors.torch.load(encoded(EVERY_KIND))) == described(EVERY_KIND)


def test_we_read_what_the_library_writes():
    assert described(tensors.decode(bytearray(safetensors.torch.save(EVERY_KIND)))) == described(EVERY_KIND)


def by_hand(dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_narrow_floats_pass_both_ways(name, tmp_path):
    tensor = torch.arange(6, dtype=torch.uint8).view(2, 3).view(getattr(torch, name))
    (tmp_path / "ours").write_bytes(encoded({"w": tensor}))
    theirs = bytearray(safetensors.torch.save({"w": tensor}))
    for back in (tensors.decode(theirs)["w"], safetensors.torch.load_file(tmp_path / "ours")["w"]):
        assert (back.dtype, back.view(torch.uint8).tolist()) == (tensor.dtype, [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("shape", [(), (0,), (2,), (3, 2)])
def test_complex128_is_pairs_to_the_library_and_complex_to_us(shape):
    tree = {"z": torch.randn(shape, dtype=torch.complex128), "pairs": torch.ones(3, 2, dtype=torch.float64)}
    assert described(safetensors.torch.load(encoded(tree))) == described(tree | {"z": torch.view_as_real(tree["z"])})
    assert described(tensors.decode(bytearray(encoded(tree)))) == described(tree)


def test_a_stored_file_with_c128_still_opens():
    file = by_hand("C128", [1], np.array([1 + 2j]).tobytes())
    assert tensors.decode(bytearray(file))["w"].tolist() == [1 + 2j]
    assert safetensors.torch.load(in_standard_types(file))["w"].tolist() == [[1, 2]]


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F6_E3M2", [4]), ("F4", [2, 3])])
def test_a_valid_type_that_torch_lacks_is_named_and_not_called_damage(dtype, shape):
    file = by_hand(dtype, shape, bytes(3))
    assert safetensors.deserialize(file)
    with pytest.raises(TensorFileError, match=rf"^its tensor 'w' .*{dtype}.*Convert"):
        tensors.decode(bytearray(file))


def test_the_same_tensors_always_give_the_same_bytes():
    assert len({encoded(EVERY_KIND) for _ in range(20)}) == 1


def test_views_and_arrays_travel_by_value():
    grid = torch.arange(6.0, requires_grad=True).view(2, 3)
    views = [grid.T, grid[1], grid[:1].expand(2, 3), torch.tensor([1j]).conj(), np.arange(3, dtype=">f4")[::-1]]
    assert [it.tolist() for it in tensors.decode(bytearray(encoded(views)))] == [it.tolist() for it in views]


def test_nesting_order_and_clashing_names_survive():
    tree = {"z": (torch.ones(1), [None, 2, "s"]), "z/0": torch.zeros(1), 3: {}, "__metadata__": torch.ones(2)}
    assert repr(tensors.decode(bytearray(encoded(tree)))) == repr(tree)


def test_flat_names_nest():
    file = safetensors.torch.save({"input/1": torch.ones(1), "input/0": torch.zeros(1), "target/box": torch.ones(1)})
    assert tensors.decode(bytearray(file)) == {"input": (0, 1), "target": {"box": 1}}


def test_changing_a_mapped_tensor_leaves_its_file(tmp_path):
    (tmp_path / "f").write_bytes(encoded(torch.ones(100_000)))
    with (tmp_path / "f").open("rb") as file:
        tensors.read(file).zero_()
        assert tensors.read(file).sum() == 100_000


def test_a_file_cut_anywhere_is_refused():
    whole = encoded({"a": torch.ones(4)})
    for size in range(len(whole)):
        with pytest.raises(TensorFileError):
            tensors.decode(bytearray(whole[:size]))


@pytest.mark.parametrize("value", [object(), torch.ones(1, device="meta"), np.array(["a"]), np.ones(1, np.longdouble)])
def test_what_cannot_travel_is_named(value):
    with pytest.raises(Unsendable, match="input/0 is a"):
        encoded({"input": [value]})


@pytest.mark.parametrize("view", [lambda it: it, lambda it: it[2:], lambda it: it.T])
@pytest.mark.parametrize("bytes_left", [0, 8])
def test_freed_storage_is_refused_and_not_read(view, bytes_left):
    tensor = view(torch.ones(4, 4))
    tensor.untyped_storage().resize_(bytes_left)
    with pytest.raises(Unsendable, match=r"weight .* freed"):
        encoded({"weight": tensor})
