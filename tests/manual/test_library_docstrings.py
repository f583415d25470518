"""Every public name of the two libraries documents its arguments, and has an example that runs."""

import doctest
import inspect

import pytest
import torch

import gradserve_curvature
import gradserve_layers

PUBLIC = [
    pytest.param(package, name, id=f"{package.__name__}.{name}")
    for package in (gradserve_curvature, gradserve_layers)
    for name in package.__all__
]


@pytest.mark.parametrize(("package", "name"), PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example(package, name):
    public = getattr(package, name)
    if inspect.isfunction(public):
        assert [
            argument for argument in inspect.signature(public).parameters if f"{argument}: " not in public.__doc__
        ] == []
    names = {"torch": torch, "nn": torch.nn} | {other: getattr(package, other) for other in package.__all__}
    runner = doctest.DocTestRunner()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for test in doctest.DocTestFinder().find(public, name, globs=names):
            runner.run(test)
    assert runner.tries
    assert not runner.failures
