"""A failed job's page, in Chromium, says what to mend."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import gradserve
from tests.sandbox.diagnosis.test_changed_dtype import Insists


@pytest.fixture
def page_of_failure(browser, client):
    with browser.new_context(base_url=client.url) as context:

        def run(kind, model, **fields):
            with pytest.raises(gradserve.ModelError) as caught:
                getattr(client, kind)(model, torch.ones(3, 4), **fields)
            page = context.new_page()
            page.goto(f"/jobs/{caught.value.job_id}")
            return page.get_by_role("main")

        yield run


def test_layers_that_do_not_fit_are_named_with_their_shapes(page_of_failure):
    page = page_of_failure("grad", nn.Sequential(nn.Linear(4, 8), nn.Linear(6, 2)), loss="sum")
    for words in (
        "layer 1, Linear(in_features=6, out_features=2, bias=True), which was given a float32 tensor of shape (3, 8)",
        "Build it with in_features=8",
    ):
        expect(page).to_contain_text(words, use_inner_text=True)
    expect(page).not_to_contain_text("in your own process")


def test_a_model_that_asserts_float32_is_told_that_check_uses_float64(page_of_failure):
    page = page_of_failure("check", Insists())
    for words in ("check ran it again in float64", "assert only x.is_floating_point()", "assert str(self.fc(x).dtype)"):
        expect(page).to_contain_text(words, use_inner_text=True)
    expect(page).not_to_contain_text("in your own process")
