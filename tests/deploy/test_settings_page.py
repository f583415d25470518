"""docs/reference/settings.md, against the settings themselves."""

import re
from pathlib import Path

from gradserve_common.settings import GIB, MIB, Settings
from tests.deploy.compose import ROOT

UNITS = {"": 1, "MiB": MIB, "GiB": GIB, "days": 24 * 3600}
SETTINGS, _, COMPOSE = (ROOT / "docs/reference/settings.md").read_text().partition("## Compose")


def rows(section):
    return re.findall(r"^\| `(\w+)` \|([^|]*)\|", section, re.MULTILINE)


def value_of(cell):
    if number := re.fullmatch(r"([\d,.]+) ?(\w*)", cell):
        return float(number[1].replace(",", "")) * UNITS[number[2]]
    if cell.startswith("`~"):
        return Path(cell.strip("`")).expanduser()
    return {"": None, "false": False, "true": True}.get(cell, cell.strip("`"))


def test_the_table_has_every_setting_once_with_its_default(monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    defaults = {f"GRADSERVE_{name.upper()}": default for name, default in Settings()}
    assert {name: value_of(cell.strip()) for name, cell in rows(SETTINGS)} == defaults
    assert len(rows(SETTINGS)) == len(defaults)


def test_the_second_table_has_every_variable_of_composes_own_with_its_defaults():
    files = "".join(path.read_text() for path in ROOT.glob("docker-compose*.yml") if "override" not in path.name)
    documented, settings = dict(rows(COMPOSE)), dict(rows(SETTINGS))
    own = set(re.findall(r"\b(?:GRADSERVE|TORCH)_\w+", files)) - settings.keys()
    assert documented.keys() == own
    for name, default in re.findall(r"\$\{(\w+):-([^}]*)\}", files):
        assert f"`{default}`" in (documented | settings)[name]
