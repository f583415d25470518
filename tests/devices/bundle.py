"""`make gpu-bundle`: gathers the wheels that `make gpu-check` needs on a machine with no network."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUNDLE = ROOT / ".gpu-bundle"
# What that machine is taken to have, beside pytest with xdist and timeout, hypothesis, psutil, safetensors and SciPy.
PRESENT = {"torch", "numpy", "httpx", "rich", "tqdm", "typer", "jinja2", "matplotlib", "nvidia-ml-py"}
# Larger than all the rest together, and only tables need it, which no step reads.
LEFT_OUT = {"pyarrow"}
LAYERS_PEERS = {"revlib", "torchdeq", "torchinterp1d"}
GLIBC_MINORS = range(17, 36)  # pip matches each tag exactly


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower()


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True, cwd=ROOT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that machine's version, such as 3.12")
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in GLIBC_MINORS] + [
        "--platform=manylinux2014_x86_64"
    ]
    version = parser.parse_args().python
    download = ["download", "--dest", BUNDLE, "--only-binary=:all:", "--python-version", version, *platforms]

    shutil.rmtree(BUNDLE, ignore_errors=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["server"]]
    pip(
        *download, "--constraint=constraints.txt", *(line for line in needed if name_of(line) not in PRESENT | LEFT_OUT)
    )
    # These are pure Python, and some come only as source.
    pure = ["--constraint=constraints.txt", "--requirement=benchmarks/peers.txt", *LAYERS_PEERS, "."]
    pip("wheel", "--no-deps", "--wheel-dir", BUNDLE, *pure)
    wheels = list(BUNDLE.iterdir())
    print(f"{BUNDLE.name} has {len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
