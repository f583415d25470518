"""The site that Zensical builds."""

import re
import shutil
import subprocess
import sys

import pytest

import gradserve
import gradserve_curvature
import gradserve_layers
from gradserve_common.protocol.registry import JOB_REQUEST
from tests.manual.pages import PAGES, ROOT

LOADED = re.compile(r"""(?:\bsrc=|\bsrcset=|<link\b[^>]*\bhref=|\burl\(|@import\s+)["']?([^"'\s)>]+)""")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Zensical builds only into its project's own folder, so this is a copy of that."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("docs", "examples", "client", "common", "curvature", "layers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "zensical.toml", folder)
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=folder, check=True)
    return folder / "site"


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
    assert 'href="../reference/examples.html#flipped_labels"' in (site / "how-to/influence.html").read_text()
    html = (site / "reference/examples.html").read_text()
    assert "load_digits" in html.split('id="flipped_labels"')[1].partition("<h2")[0]


def test_every_page_is_in_the_navigation():
    navigation = (ROOT / "zensical.toml").read_text()
    assert [page for page in PAGES if f'"{page.relative_to(ROOT / "docs")}"' not in navigation] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_into_the_manual_lead_somewhere(site, name):
    links = re.findall(r"\]\(docs/([^)#]+)\.md(?:#([^)]+))?\)", (ROOT / name).read_text())
    assert links
    for page, anchor in links:
        html = (site / f"{page}.html").read_text()
        assert not anchor or f'id="{anchor}"' in html, f"{page}#{anchor}"


def test_the_errors_page_has_every_error_of_a_job():
    page = (ROOT / "docs/reference/errors.md").read_text()
    assert [error for error in gradserve.JobError.__subclasses__() if f"`{error.__name__}`" not in page] == []
