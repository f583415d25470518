"""The methods and result classes that are generated from the kinds."""

import inspect
import pickle
import subprocess
import sys
from datetime import UTC, datetime
from typing import get_type_hints

import pytest

import gradserve
from gradserve._kinds.generate import generated
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.registry import KINDS


def test_the_generated_files_are_current():
    stale = [file.name for file, text in generated().items() if file.read_text(encoding="utf-8") != text]
    assert not stale, "run `make kinds`"


@pytest.mark.parametrize("client_class", [gradserve.Client, gradserve.AsyncClient])
def test_a_method_declares_and_describes_each_field(client_class):
    for name, kind in KINDS.items():
        method = getattr(client_class, name)
        arguments = inspect.signature(method).parameters.keys() - {"self"}
        assert arguments >= kind.request.model_fields.keys() - {"kind", "unsent_env", "data"}
        assert get_type_hints(method).keys() == arguments | {"return"}
        assert [argument for argument in arguments if f" {argument}: " not in method.__doc__] == []


def test_a_misspelt_method_or_missing_argument_fails_as_in_python():
    with gradserve.Client() as client:
        with pytest.raises(AttributeError, match="'Client' object has no attribute 'gradient'"):
            client.gradient  # noqa: B018
        with pytest.raises(TypeError, match="xnew"):
            client.interp1d([0.0], [1.0])


def test_a_result_is_pickled_under_the_name_that_it_was_released_with():
    result = gradserve.GradResult(JobRecord(id="j1", kind="grad", created_at=datetime.now(UTC)), {})
    assert b"cgradserve._results\nGradResult\n" in pickle.dumps(result, protocol=2)


def test_the_errors_module_is_an_attribute_of_the_package():
    subprocess.run([sys.executable, "-c", "import gradserve; gradserve.errors.JobError"], check=True)
