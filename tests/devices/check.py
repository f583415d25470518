"""`make gpu-check`: runs all that needs a GPU, from the checkout and the bundle alone, and writes one report."""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from tests.devices.bundle import BUNDLE, ROOT

SOURCES = "client", "common", "curvature", "layers", "service", "worker"
STEP_SECONDS = 570
SERVICE_TESTS = [
    *(f"tests/devices/test_{name}.py" for name in ("kinds", "jobs", "routing", "planning")),
    "tests/sandbox/guards/test_guards.py",
    "tests/sandbox/jobs/test_layer_kinds.py",
]
LIBRARY_TESTS = [
    *(
        "tests/layers",
        "tests/curvature",
        "tests/devices/test_curvature.py",
        "tests/sandbox/loading/test_model_source.py",
    )
]
# By step: the tests and how many cores each process of theirs wants, or else the benchmarks.
TESTS = {"libraries": (LIBRARY_TESTS, 1), "jobs": (SERVICE_TESTS, 3), "slot": (["tests/devices/test_slot.py"], None)}
BENCHMARKS = {
    "speed": ("curvature", "rules"),
    "peers": ("deq", "reversible", "interp", "service"),
    "spectra": ("estimators", "per_sample"),
    "attribution": ("attribution", "attribution_quality"),
    "tasks": ("research", "laplace", "everyday"),
    "team": ("team", "busy"),
    "load": ("load",),
    "large": ("large_jobs", "large"),
}
DESCRIBE = """
import sys, torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("gpu-check needs an NVIDIA GPU and a CUDA build of torch. DEVICE=cpu rehearses it without one.")
print(torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "CPU (a rehearsal)", "· torch", torch.__version__)
"""


def installed(folder):
    """The variables under which Python finds the checkout's code, and then the bundle's."""
    wheels = sorted(BUNDLE.glob("*.whl"))
    if not wheels:
        sys.exit("There is no bundle: run `make gpu-bundle` on a machine with a network, and bring .gpu-bundle along.")
    site = folder / "site-packages"  # a sandbox may read a folder of this name
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", site, *wheels]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    for ours in ("tests", "examples"):  # kronfluence installs packages of these names
        shutil.rmtree(site / ours, ignore_errors=True)
    return {"PYTHONPATH": os.pathsep.join(map(str, [*(ROOT / name for name in SOURCES), site]))}


def run(arguments, environment, log):
    """Whether it passed. At its time limit it is interrupted, so that it still says what it has found."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], env=environment, cwd=ROOT, stdout=output, stderr=output
        )
        try:
            return process.wait(STEP_SECONDS) == 0
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            process.wait()
            return False


def run_tests(paths, cores_each, environment, log):
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        processes = max(2, min(12, os.cpu_count() // cores_each)) if cores_each else 0
        options = ["-q", "-m", "gpu", "--tb=short", f"-n{processes}", "-o", "junit_family=xunit1", "--durations=5"]
        arguments = ["pytest", *options, f"--junitxml={results.name}", *paths]
        passed = run(arguments, environment | {"OMP_NUM_THREADS": "1"}, log)
        cases = list(ElementTree.parse(results.name).iter("testcase")) if Path(results.name).stat().st_size else []
    facts = defaultdict(list)
    for fact in (fact for case in cases for fact in case.iter("property")):
        facts[fact.get("name")].append(fact.get("value"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    return passed, [
        log.read_text().strip().rpartition("\n")[2],
        *(f"{name}: {', '.join(sorted(values))}" for name, values in facts.items()),
        *(f"FAILED {case.get('file')} {case.get('name')}" for case in failed[:20]),
    ]


def run_benchmarks(suites, device, environment, log):
    passed = run(["benchmarks", "--device", device, *suites], environment, log)
    return passed, log.read_text().splitlines()[-60:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join([*TESTS, *BENCHMARKS]))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the report and each step's log")
    given = parser.parse_args()
    if unknown := set(given.steps) - {*TESTS, *BENCHMARKS}:
        parser.error(f"there is no step {min(unknown)}")
    machine = subprocess.run([sys.executable, "-c", DESCRIBE, given.device], stdout=subprocess.PIPE, text=True)
    if machine.returncode:
        sys.exit(1)
    given.out.mkdir(parents=True, exist_ok=True)
    report = [f"{machine.stdout.strip()} · Python {platform.python_version()} · Linux {platform.release()}"]
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | installed(Path(folder)) | {"TEST_GPU": given.device}
        for step in given.steps or [*TESTS, *BENCHMARKS]:
            print(f"Running {step}", flush=True)
            started, log = time.monotonic(), given.out / f"{step}.log"
            if step in TESTS:
                passed, lines = run_tests(*TESTS[step], environment, log)
            else:
                passed, lines = run_benchmarks(BENCHMARKS[step], given.device, environment, log)
            outcomes.append(passed)
            report += ["", f"{step}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s"]
            report += [f"  {line}" for line in lines]
            (given.out / "report.txt").write_text("\n".join(report) + "\n")
    print("\n".join(report))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
