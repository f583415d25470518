"""Choosing many names, and what the estimators take of a machine's memory."""

from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradserve_curvature import Hessian, ModelError, NameIndex, density, eigen, watching_workspaces
from gradserve_curvature._tensors.free_memory import free_memory

MIB = 2**20


@given(st.lists(st.text("ab.[]!*", max_size=6), unique=True), st.lists(st.text("aab..[]!*?", max_size=7), min_size=20))
def test_the_index_matches_as_fnmatch_does(names, patterns):
    index = NameIndex(names)
    patterns += [f"{name[:cut]}{wild}{name[cut + 1 :]}" for name in names for cut in (0, 3) for wild in ("*", "[!b]")]
    for pattern in patterns:
        assert index.matching(pattern) == [name for name in names if fnmatchcase(name, pattern)]


@pytest.mark.parametrize("form", ["blocks.{}.weight", "blocks.{}.*", "*.{}.weight", "*.{}.*", "b*s.{}.[wb]*"])
def test_a_pattern_is_tried_on_few_of_many_names(form, monkeypatch):
    tried = []
    monkeypatch.setattr(
        "gradserve_curvature._tensors.names.fnmatchcase", lambda *it: tried.append(it) or fnmatchcase(*it)
    )
    index = NameIndex(f"blocks.{number}.{name}" for number in range(1000) for name in ("weight", "bias"))
    for number in range(1000):
        assert index.matching(form.format(number))[0] == f"blocks.{number}.weight"
    assert len(tried) < 20 * 2000


V1 = "memory/", "4:memory:", "limit_in_bytes", "usage_in_bytes", "total_"
V2 = "", "0::", "max", "current", ""


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize("group", ["", "slice/job"])
def test_the_page_cache_is_free_memory_and_tmpfs_is_not(version, group, tmp_path):
    top, line, limit, used, total = version
    folder = f"sys/fs/cgroup/{top}{group}"
    files = {
        "proc/meminfo": "MemAvailable: 99999999 kB",
        "proc/self/cgroup": f"{line}/slice/job\n",
        f"{folder}/memory.{limit}": "1000",
        f"{folder}/memory.{used}": "990",
        f"{folder}/memory.stat": f"file 800\n{total}shmem 100\n{total}active_file 300\n{total}inactive_file 400\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(torch.device("cpu"), tmp_path) == 710


def hessian(inputs, outputs):
    return Hessian(nn.Linear(inputs, outputs), (torch.randn(8, inputs), torch.randn(8, outputs)), "mse")


def test_density_allocates_only_for_the_steps_that_it_can_take():
    matrix, workspaces = hessian(4, 3), []
    with watching_workspaces(workspaces.append):
        found = density(matrix, steps=10**12)
    assert found.nodes.shape == (4, 15)
    assert workspaces[0].bytes < MIB
    torch.testing.assert_close(found.density, density(matrix, steps=15).density)


@pytest.mark.parametrize(
    ("estimator", "option", "count"),
    [
        (density, "probes", 10**12),
        (eigen, "k", 10**6),
    ],
)
def test_a_count_that_could_never_fit_is_refused_before_any_product(estimator, option, count):
    matrix = hessian(2000, 2000)
    with pytest.raises(ModelError, match=f"{option}={count:,}.* for its own vectors"):
        estimator(matrix, **({"max_products": 10**7} if estimator is eigen else {}) | {option: count})
    assert matrix.products == 0
