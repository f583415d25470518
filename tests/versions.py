"""`make versions-check`: runs the demo and the tests with other versions of torch and of the other dependencies."""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST_TORCH, NEWEST_TORCH = "2.10.0", "2.16.0"
FLOORS = "floors"
# A job of each kind, the guards, the rules, the search for patches, and the trials of torch's private names.
CORE = [
    "tests/devices/test_kinds.py",
    "tests/sandbox/guards/test_guards.py",
    "tests/curvature/rules/test_rules.py",
    "tests/wire/test_patches.py",
    "tests/sandbox/test_torch_internals.py",
]


def pins(setup):
    """The usual versions with another torch, or each dependency at the lowest version that pyproject.toml allows."""
    if setup != FLOORS:
        return re.sub(r"(?m)^torch==.*", f"torch=={setup}", (ROOT / "constraints.txt").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["server"], *extras["demo"]]
    return "\n".join(re.sub(r"\[\w+\]", "", line).replace(">=", "==") for line in declared)


def install(setup, folder):
    """The Python of a new environment. uv unpacks a torch several times as fast as pip."""
    python, constraints = folder / "venv/bin/python", folder / "constraints.txt"
    constraints.write_text(pins(setup))
    uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "--cache-dir", folder / "cache"]
    subprocess.run([*uv, "venv", "--seed", "--python", sys.executable, folder / "venv"], check=True)
    packages = ["--constraint", constraints, "--editable", f"{ROOT}[dev]"]
    subprocess.run([*uv, "pip", "install", "--python", python, *packages], check=True)
    return python


def passes(setup, only_the_core):
    print(f"With {'every dependency at its floor' if setup == FLOORS else f'torch {setup}'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        python = install(setup, Path(folder))
        if only_the_core:
            command = [python, "-m", "pytest", "--quiet", "--numprocesses=2", "--dist=loadfile", *CORE]
        else:
            command = ["make", "demo", "test", "VENV=", f"PYTHON={python}"]
        return subprocess.run(command, cwd=ROOT).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=f"a version of torch, or {FLOORS}")
    parser.add_argument("--core", action="store_true", help="only the quick core, on the oldest and the newest torch")
    given = parser.parse_args()
    setups = given.setups or [OLDEST_TORCH, NEWEST_TORCH, *([] if given.core else [FLOORS])]
    if failed := [setup for setup in setups if not passes(setup, given.core)]:
        sys.exit(f"Failed with {', '.join(failed)}.")


if __name__ == "__main__":
    main()
