"""The site that MkDocs builds."""

import re
import subprocess
import sys

import pytest

import gradserve
import gradserve_curvature
import gradserve_layers
from gradserve_common.protocol.registry import JOB_REQUEST
from tests.manual.pages import ROOT

LOADED = re.compile(r"""(?:\bsrc=|\bsrcset=|<link\b[^>]*\bhref=|\burl\(|@import\s+)["']?([^"'\s)>]+)""")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


def test_it_loads_nothing_from_other_hosts(site):
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    loaded = {address for file in files for address in LOADED.findall(file.read_text())}
    assert any(address.endswith(".js") for address in loaded)
    assert not {address for address in loaded if re.match(r"(https?:)?//", address)}


@pytest.mark.parametrize(
    ("page", "package"), [("sdk", gradserve), ("layers", gradserve_layers), ("curvature", gradserve_curvature)]
)
def test_the_reference_has_every_public_name(site, page, package):
    html = (site / f"reference/{page}.html").read_text()
    assert [
        name for name in package.__all__ if name != "errors" and f'id="{package.__name__}.{name}"' not in html
    ] == []


def test_the_reference_has_every_kind_and_field(site):
    html = (site / "reference/kinds.html").read_text()
    schema = JOB_REQUEST.json_schema()
    shared = html.partition('<h2 id="kinds"')[0]
    for kind, address in schema["discriminator"]["mapping"].items():
        section = html.split(f'<h3 id="{kind}"')[1].partition("<h3")[0]
        fields = schema["$defs"][address.rpartition("/")[2]]["properties"].keys() - {"kind"}
        assert [name for name in fields if f"<td><code>{name}</code>" not in shared + section] == []


def test_the_reference_has_nested_commands_with_their_options(site):
    html = (site / "reference/commands.html").read_text()
    assert "--data-dir" in html.split('id="gradserve-keys-revoke"')[1].partition("<h2")[0]


def test_a_link_to_an_example_leads_to_its_code(site):
    assert 'href="examples.html#sharpness"' in (site / "spectra.html").read_text()
    assert "load_digits" in (site / "examples.html").read_text().split('id="sharpness"')[1].partition("<h2")[0]


def test_the_errors_page_has_every_error_of_a_job():
    page = (ROOT / "docs/errors.md").read_text()
    assert [error for error in gradserve.JobError.__subclasses__() if f"`{error.__name__}`" not in page] == []
