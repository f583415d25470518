"""Real jobs of every kind in Chromium: how to send one, and what its page tells."""

import json
import os
import re
import subprocess

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.registry import KINDS
from gradserve_service.dashboard.job_view import JobView
from tests.cluster import eventually
from tests.dashboard.chromium import PHONE, drawn, expect_plot, go_to, submit, visit

# The least contrast of any text with what is behind it, by WCAG 2.
CONTRAST = """() => {
  const parts = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => parts(colour).slice(0, 3).map(part => part / 255)
    .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return parts(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = node => [...node.childNodes].some(child => child.nodeType === 3 && child.data.trim());
  return Math.min(...[...document.querySelectorAll('main *')].filter(hasText).map(node => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""
CONTROLS = "button, .button, select, input, summary, .aside, .top nav a, #list td:first-child a"
HEIGHTS = "nodes => nodes.map(node => node.getBoundingClientRect().height).filter(height => height > 0)"


@pytest.fixture(scope="module")
def examples(service):
    """The record of each kind's example."""

    def run(kind):
        address = f"/v1/jobs/{service.http.post('/v1/jobs', json=kind.example_request).json()['id']}"
        eventually(lambda: service.http.get(address, headers={"Prefer": "wait=10"}).json()["ended_at"], within=180)
        return service.http.get(address).json()

    return {name: run(kind) for name, kind in KINDS.items()}


def lines_of(page, section):
    rows = page.locator(f"#{section} tr")
    return dict(rows.evaluate_all("rows => rows.map(row => [row.cells[0].textContent, row.cells[1].textContent])"))


def run_in_shell(command):
    environment = {"PATH": os.environ["PATH"], "GRADSERVE_API_KEY": "a-key"}
    return json.loads(subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True).stdout)


def test_an_hvp_request_can_be_written_from_the_reference_alone(browser, service):
    with browser.new_context(base_url=service.url) as context:
        (page := context.new_page()).goto("/docs")
        page.get_by_role("link", name="JobRequest").first.click()
        page.locator("#JobRequest tr", has_text="required").get_by_role("link", name='"hvp"').click()
        hvp = page.locator(":target")
        expect(hvp).to_have_id("kind-hvp")
        assert set(hvp.locator("tr:has(.flag) th").all_text_contents()) == {"kind", "data", "model", "loss", "vector"}
        expect(hvp.locator(".returns tr").first).to_contain_text(re.compile("hvp.*each parameter.*in the result"))
        record = run_in_shell(hvp.locator("pre").text_content())
        assert set(record["values"]) <= set(hvp.locator(".returns th").all_text_contents())

        hvp.get_by_role("link", name="what a model, a batch and a vector hold").click()
        holds = lines_of(page, "holds")
        assert "an input" in holds["data"]
        assert "one array for each parameter" in holds["vector"]
        result = run_in_shell(page.locator("#answer pre").text_content().replace("ID", record["id"]))
        assert list(result) == ["hvp/0.weight", "hvp/0.bias"]
        for name in KINDS:
            assert f'"kind": "{name}"' in page.locator(f"#kind-{name} pre").text_content()


def test_a_job_shows_its_request(browser, service):
    class Classifier(nn.Linear):
        pass

    data = [(torch.ones(2, 3), torch.tensor([0, 1]))] * 20
    with service.client("a-key") as client:
        module = client.eigen(Classifier(3, 2), data, loss="cross_entropy", matrix="ggn", k=2, env={"TOKEN": "hush"}).id
    with visit(browser, service, f"/jobs/{module}") as page:
        expected = {"model": "Classifier", "data": "20 batches", "loss": "cross_entropy", "matrix": "ggn", "k": "2"}
        assert lines_of(page, "request").items() >= (expected | {"env": "TOKEN"}).items()
        page.get_by_text("Every field").click()
        assert (
            json.loads(page.locator("#request pre").inner_text())
            == service.http.get(f"/v1/jobs/{module}/request").json()
        )
        assert "hush" not in page.content()
        page.goto(f"/jobs/{submit(service, 'raise ValueError', params=['w'])}")
        expect(page.locator("h1 .status")).to_have_text("failed")
        assert lines_of(page, "request").items() >= {"model": "Line() in line.py", "params": "w"}.items()


@pytest.mark.timeout(600)  # it runs and draws every kind
def test_every_kind_has_a_page_with_its_answer_in_both_themes(browser, service, examples):
    with visit(browser, service) as page:
        for name, record in examples.items():
            page.goto(f"/jobs/{record['id']}")
            expect(page.locator("h1 .status")).to_have_text("succeeded")
            assert JobView(JobRecord(**record)).headline, name
            assert page.locator("#purpose").text_content()
            assert "data" in lines_of(page, "request")
            assert lines_of(page, "arrays").keys() == record["tensors"].keys()
            assert all(re.match(r"-?\d", text) for text in page.locator(".preview").all_text_contents()), name
            assert page.locator("#plot, .preview, #findings").count(), name
            if record["has_plot"]:
                expect_plot(page)
            for theme in ("light", "dark"):
                page.emulate_media(color_scheme=theme)
                assert page.evaluate(CONTRAST) >= 4.5, (name, theme)

        page.goto(f"/jobs/{examples['hvp']['id']}")
        shown = page.locator("#arrays tr", has_text="hvp/0.bias").locator(".preview").text_content()
        exact = service.http.get(f"/v1/jobs/{examples['hvp']['id']}/result?format=json").json()["hvp/0.bias"]
        assert json.loads(f"[{shown}]") == pytest.approx(exact, rel=1e-3)


@pytest.mark.timeout(600)
def test_on_a_phone_controls_fit_a_finger_and_plots_can_be_read(browser, service, examples):
    waiting = submit(service, wait=0, device="cuda")
    with visit(browser, service, **PHONE) as page:
        for path in (
            "/?status=succeeded",
            f"/jobs/{waiting}",
            *(f"/jobs/{record['id']}" for record in examples.values()),
        ):
            go_to(page, path)
            assert min(page.locator(CONTROLS).evaluate_all(HEIGHTS)) >= 44, path
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
            for plot in page.locator("#plot img").all():
                svg = drawn(page)
                scale = plot.bounding_box()["width"] / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
                assert scale * min(map(float, re.findall(r"font(?:-size)?: (?:\d+ )?([\d.]+)px", svg))) >= 10, path


def test_a_sweep_of_eigenvalues_has_the_curves_that_the_sdk_draws(browser, service):
    checkpoints = [nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)) for _ in range(2)]
    batch = torch.randn(8, 2), torch.randn(8, 1)
    with service.client("a-key") as client:
        sweep = client.sweep("eigen", checkpoints[0], batch, checkpoints=checkpoints, loss="mse", k=2)
    with visit(browser, service, f"/sweeps/{sweep[0].record.sweep.id}") as page:
        assert drawn(page) == sweep.plot()._repr_svg_()


def test_a_sweep_and_a_spread_are_one_entry_each_with_their_parts(browser, service, tmp_path):
    model, batch = nn.Linear(2, 1), (torch.ones(3, 2), torch.ones(3, 1))
    for step in (1, 2, 10):
        torch.save((model if step != 2 else nn.Linear(5, 5)).state_dict(), tmp_path / f"step{step}.pt")
    with service.client("a-key") as client:
        with pytest.warns(match="1 of the 3 checkpoints failed"):
            sweep = client.sweep("grad", model, batch, checkpoints=tmp_path, loss="mse", tags=["parts"])
        spread = client.grad(model, [batch] * 4, loss="mse", spread=2, tags=["parts"])
    with visit(browser, service, "/?tag=parts") as page:
        expect(page.locator("#list td:first-child")).to_have_text([spread.id, "Sweep of 3 checkpoints"])
        expect(page.locator("#list .outcome")).to_contain_text(["in 2 shares", "2 succeeded, 1 failed"])
        expect(page.locator("#count")).to_have_text("1–2 of 2")
        page.get_by_role("link", name="Sweep of").click()
        expect(page.locator("#list .name")).to_have_text(["step1.pt", "step2.pt", "step10.pt"])
        expect(page.locator("#list .outcome").last).to_contain_text(f"loss {sweep[2].loss:.6g}")
        assert drawn(page) == sweep.plot()._repr_svg_()

        page.goto("/?tag=parts&status=failed")
        page.get_by_role("link", name="Sweep of").click()
        expect(page.locator("#list .name")).to_have_text(["step2.pt"])
        expect_plot(page)
        page.locator("#list .id").click()
        expect(page.locator("#whole")).to_have_text("This is checkpoint step2.pt of a sweep of 3.")

        page.goto(f"/jobs/{spread.id}")
        expect(page.locator("#parts .id")).to_have_text(spread.jobs)
        expect_plot(page)
        page.locator("#parts .id").first.click()
        page.locator("#whole").get_by_role("link").click()
        expect(page.locator("h1")).to_contain_text(spread.id)
