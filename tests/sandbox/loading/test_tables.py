"""Tables as people save them."""

import gzip
import io

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import gradserve
from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.sandbox.loading.batches import Batches
from tests.folder_host import FolderHost

CLEAN = "size,Label,age\n1234.5,1,-0.25\n2,0,3e-2\n0.125,2,7\n"
X, Y = torch.tensor([[1234.5, -0.25], [2, 0.03], [0.125, 7]], dtype=torch.float64), torch.tensor([1, 0, 2])
FRAME = pd.read_csv(io.StringIO(CLEAN))
MODEL = {"format": "layers", "layers": [{"type": "Linear", "args": [2, 3]}]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    host = FolderHost(tmp_path_factory.mktemp("tables"))

    def batches(*contents, kind="grad", **fields):
        fields = {name: value for name, value in ({"target": "Label"} | fields).items() if value is not None}
        loss = {"loss": "cross_entropy"} if kind == "grad" else {}
        return list(Batches(host.job(kind=kind, model=MODEL, data=[host.add(it) | fields for it in contents], **loss)))

    return batches


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " | ").upper(),
        CLEAN.replace(",", "   "),
        "sep=;\r" + CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234").replace("\n", ";;\r"),
        'size,Label,age\n"1 234,5",1,"−0,25"\n"2",0,"3e-2"\n"0,125",+2,7',
        CLEAN.replace("1234.5", '"1,234.5"').replace(",1,", ",1.0,"),
        "Predicting Label from size,,\nLabel\n\n" + CLEAN + ",,\n  \n",
        FRAME.to_csv(),
        gzip.compress(CLEAN.encode()),
        FRAME.set_axis([5, 3, 4]).to_parquet(),
        FRAME.astype({"age": str, "Label": "category"}).to_parquet(),
        "# " + CLEAN,
        "# Label, in classes, by size\n" + CLEAN,
        "# " + CLEAN.replace(",", " ").replace("\n", " \n"),
        "# Label size age\n1 1234.5 -0.25\n0 2 3e-2\n2 0.125 7\n".replace(" ", "\t").replace("#\t", "# "),
    ],
    ids=range(16),
)
def test_each_gives_what_the_clean_file_does(read, content):
    assert_close(read(content), [(X, Y)], rtol=0, atol=0)


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.floats(-1e9, 1e9), st.integers(0, 9)), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "Run 7\n", "a, b; c\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_numbers_survive_any_way_of_saving(read, rows, separator, mark, end, title, encoding):
    rows = [*rows, (0.5, 0)]
    lines = [f"x{separator}Label", *(f'"{str(x).replace(".", mark)}"{separator}{y}' for x, y in rows)]
    ((x, y),) = read((title + end.join(lines)).encode(encoding))
    assert list(zip(x[:, 0].tolist(), y.tolist(), strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Title\n\n" + CLEAN.replace("3e-2", ""), r"row 5 of the file \(sample 1\), column 'age', is empty"),
        (CLEAN.replace(",7", ""), "row 4 of the file has 2 cells.* column 'age', or one before it, is empty"),
        (CLEAN.replace(",0,", ",cat,"), "row 3 .* column 'Label', is 'cat', which is not a number"),
        (CLEAN.replace(".", ","), "row 2 of the file has 5 cells, and the header has 3"),
        ("x;Label\n1,234;0\n12;1\n", "'1,234', which is ambiguous"),
        ("x;Label\n1.234;0\n12;1\n", "'1.234', which is ambiguous"),
        ("x;Label\n1,5;0\n1.5;1\n", "row 3 .* another decimal mark than '1,5'"),
        (CLEAN.replace("Label", "class"), "no row holds the column 'Label'. Its columns seem to be size, class, age"),
        (CLEAN.replace("age", "Label"), "2 of its columns are named 'Label'"),
        ("x,Label\n", "a header, and no rows"),
        (FRAME.mask(FRAME == 2).to_parquet(), r"row 1 \(counting from 0\), column 'size', is empty"),
        (FRAME.assign(age=pd.Timestamp(0).date()).to_parquet(), "column 'age', is a date32"),
        (b"\x93NUMPY\x01\x00", "neither CSV nor Parquet"),
        (CLEAN.replace("3e-2", '"3e-2'), "cannot be read as CSV after row 2"),
        (CLEAN.replace("1234.5", "12 3456"), "'12 3456', which is not a number"),
    ],
    ids=range(15),
)
def test_a_fault_is_named(read, content, words):
    with pytest.raises(JobFailure, match=words):
        read(content)


@pytest.mark.parametrize("separator", ", ")
def test_a_missing_cell_never_moves_the_others_into_its_column(read, separator):
    with pytest.raises(JobFailure, match="row 3 of the file has 2 cells"):
        read("Label,size,age\n1,10,100\n0,200 \n".replace(",", separator), columns=["size"])


def test_a_header_may_be_a_comment_or_begin_with_a_column_of_that_name(read):
    for content in ("# Label size age\n1 10 100\n", "# Label size age\n7 1 10 100\n"):
        assert_close(read(content, columns=["size"]), [(torch.tensor([[10.0]]).double(), torch.tensor([1]))])


@pytest.mark.parametrize("times", [pd.to_datetime([1, 2, 3], unit="D"), pd.to_timedelta([1, 2, 3], unit="s")])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_times_are_not_numbers(client, read, times, unit):
    frame = FRAME.assign(age=times.as_unit(unit))
    with pytest.raises(gradserve.InvalidData, match=r"column 'age', is .* not a number"):
        client.grad(nn.Linear(2, 3), gradserve.Table(frame, target="Label"), loss="cross_entropy")
    with pytest.raises(JobFailure, match=r"column 'age', is .* not a number"):
        read(frame.to_parquet())


def test_options_choose_the_columns_the_batches_and_the_mark(read):
    assert_close(read(CLEAN, batch_size=2, columns=["AGE"]), [(X[:2, 1:], Y[:2]), (X[2:, 1:], Y[2:])])
    assert_close(read(CLEAN, target=["age", "size"]), [(Y[:, None].double(), X.flip(1))])
    assert [read("x;Label\n1,234;0\n", decimal=mark)[0][0].item() for mark in ".,"] == [1234, 1.234]
    assert_close(read("Title\n" + CLEAN, kind="forward", target=None, batch_size=9)[0][:, [0, 2]], X)
    with pytest.raises(JobFailure, match=r"row 2 .* 'NA'"):
        read(CLEAN.replace("1234.5", "NA"), kind="forward", target=None, batch_size=9)
    assert_close(read(CLEAN, FRAME[["age", "Label", "size"]].to_csv(index=False)), [(X, Y)] * 2)


@pytest.mark.parametrize(
    ("model", "loss", "target"),
    [
        (nn.Linear(2, 3), "cross_entropy", Y),
        (nn.Linear(2, 1), "mse", Y[:, None].double()),
        (nn.Sequential(nn.Linear(2, 1), nn.Flatten(0)), lambda output, y: F.mse_loss(output, y), Y.double()),
    ],
)
def test_through_the_service_a_target_is_shaped_for_the_model(client, tmp_path, model, loss, target):
    (tmp_path / "rows.csv").write_text(CLEAN)
    expected = client.grad(model.double(), (X, target), loss=loss).grad
    uploaded = client.upload(gradserve.Table(FRAME.astype({"age": object}), "Label"))
    for table in (gradserve.Table(tmp_path / "rows.csv", target="label", batch_size=2), uploaded):
        assert_close(client.grad(model, table, loss=loss).grad, expected)


def test_inputs_need_no_target_and_are_matched_by_name(client):
    model, table = nn.Linear(2, 1).double(), gradserve.Table(FRAME, target="Label")
    found = client.laplace(model, table, loss="mse", inputs=gradserve.Table(FRAME[["age", "size"]], target="Label"))
    assert_close(found.mean, model(X).detach())
    with pytest.raises(gradserve.InvalidData, match=r"row 1 \(counting from 0\), column 'age', is 'old'"):
        client.grad(model, gradserve.Table(FRAME.assign(age=[1, "old", None]), target="Label"), loss="mse")
    with pytest.raises(gradserve.InvalidData, match="The input has the columns size, age, id"):
        client.grad(model, gradserve.Table(FRAME.assign(id=1), target="Label"), loss="mse")
    with pytest.raises(gradserve.RequestError, match=r"gradserve\.Table\(frame"):
        client.grad(model, FRAME, loss="mse")


def test_a_commented_header_does_not_hide_that_queries_have_another_order(client, tmp_path):
    (tmp_path / "rows.csv").write_text("# " + CLEAN)
    model, queries = nn.Linear(2, 1), gradserve.Table(FRAME, target="Label", columns=["age", "size"])
    index = client.index(model, gradserve.Table(tmp_path / "rows.csv", target="Label"), loss="mse")
    with pytest.raises(gradserve.InvalidData, match="in that order"):
        client.attribution(model, index, queries=queries, loss="mse")
