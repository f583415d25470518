"""The doctor, on parts that are really broken."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from pydantic import SecretStr

from gradserve.admin.doctor import redis
from gradserve.admin.doctor.blobs import check_blobs
from gradserve.admin.doctor.findings import Finding, begin
from gradserve.admin.doctor.machine import check_confinement, check_devices
from gradserve.admin.doctor.service import check_service
from gradserve.admin.doctor.slots import check_slots
from gradserve_common.protocol.records import WorkerInfo
from gradserve_common.settings import Settings
from tests.cluster import free_port
from tests.devices.fixtures import patched
from tests.supervisor.test_out_of_service import NO_LANDLOCK

# `None` in sys.modules makes a package look as if it were not installed.
PROGRAM = "import sys; sys.modules.update(dict.fromkeys({})); from gradserve.cli import main; main()"
SERVER = ("docket", "fastapi", "obstore", "pydantic_settings", "redis", "structlog", "torch", "uvicorn")
OLD_DRIVER = """
#include <stdio.h>
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "550.54"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return 0; }
"""


def run(folder, *options, without=(), **variables):
    command = [sys.executable, "-c", PROGRAM.format(without), "doctor", "--data-dir", folder, *options]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def doctor(folder, *options, **keywords):
    done = run(folder, "--json", *options, **keywords)
    report = json.loads(done.stdout)
    findings = [Finding(**finding) for finding in report["findings"]]
    assert (done.returncode, report["ok"]) == ((1, False) if said(findings, "broken") else (0, True))
    return findings


def said(findings, status, part=None):
    """The words of the findings of this status. Whatever is wrong must come with a fix."""
    chosen = [it for it in findings if it.status == status and part in (None, it.part)]
    assert status in ("ok", "skipped") or all(it.fix for it in chosen)
    return " ".join(f"{it.message} {it.fix or ''}" for it in chosen)


def on_redis(url):
    return list(redis.check_redis(Settings(redis_url=SecretStr(url))))


@pytest.mark.skipif(not shutil.which("cc") or bool(torch.version.cuda), reason="needs a C compiler and a CPU torch")
def test_a_machine_with_a_gpu_a_cpu_torch_and_no_landlock(tmp_path):
    (tmp_path / "driver.c").write_text(OLD_DRIVER)
    sources = Path(__file__).parents[1] / "devices/mock_nvml.c", tmp_path / "driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", *sources], check=True)
    variables = patched(tmp_path / "patch", NO_LANDLOCK)
    findings = doctor(tmp_path / "data", LD_LIBRARY_PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="1", **variables)
    assert [it.part for it in findings if it.status == "broken"] == ["devices"]
    assert f"(Mock 1) does not work: torch {torch.__version__} is built without CUDA" in said(findings, "broken")
    assert said(findings, "ok", "devices").startswith("cpu (")
    assert "Landlock is not available" in said(findings, "warning", "confinement")
    assert "held by seccomp" in said(findings, "ok", "confinement")
    assert "will run its own" in said(findings, "ok", "redis")
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(("driver", "advice"), [(12, "Upgrade the driver to one for CUDA 13"), (13, "no kernel image")])
def test_a_driver_is_blamed_only_if_it_is_older_than_torch(driver, advice):
    report = {
        "torch": {"version": "2.13.0", "cuda": "13.2"},
        "driver": {"installed": True, "fault": None, "version": "550.54", "cuda_major": driver},
        "refusal": None,
        "lost_gpus": {"cuda:1": "GPU is lost"},
        "devices": [{"label": "cuda:0", "name": "Mock", "fault": "no kernel image", "confinement": None}],
    }
    assert advice in said(check_devices(report), "broken")
    assert "cannot describe cuda:1: GPU is lost" in said(check_devices(report), "broken")
    assert said(check_confinement(report), "skipped")


def test_the_services_image_and_an_sdk_alone(cluster, tmp_path):
    cluster.start_service(api_keys="ann:the-key-of-ann", data_dir=tmp_path)
    addresses = {"GRADSERVE_REDIS_URL": cluster.settings["redis_url"], "GRADSERVE_BLOB_URL": str(cluster.blobs)}
    findings = doctor(tmp_path, without=("torch",), **addresses)
    assert said(findings, "broken").startswith("No worker is alive")
    assert "every change to disk" in said(findings, "ok", "redis")
    assert "written, read and deleted" in said(findings, "ok", "blobs")
    assert "on a worker" in said(findings, "skipped", "devices")

    slot = WorkerInfo(id="one", device="cpu", device_name="", threads=1, memory_mib=1, python="3", packages={})
    cluster.redis.hset("gs:workers", "one", slot.model_dump_json())
    cluster.redis.zadd("gs:alive:cpu", {"one": 2**40})
    findings = doctor(tmp_path, without=SERVER, GRADSERVE_URL=cluster.url, GRADSERVE_API_KEY="the-key-of-ann")
    assert [(it.part, it.status) for it in findings] == [
        *(("service", "ok"), ("key", "ok"), ("workers", "ok"), ("deployment", "skipped"))
    ]
    refused = run(tmp_path, "--url", cluster.url, without=SERVER, GRADSERVE_API_KEY="another-key")
    assert refused.returncode == 1
    assert "refuses this key" in refused.stdout
    assert "another-key" not in refused.stdout + refused.stderr
    assert "GRADSERVE_URL" in said(doctor(tmp_path, without=SERVER), "broken")


def test_each_way_for_redis_to_be_wrong(cluster):
    url = cluster.settings["redis_url"]
    for option, value, status, advice in [
        ("no-appendfsync-on-rewrite", "yes", "warning", "while it rewrites"),
        ("appendfsync", "everysec", "warning", "WAITAOF"),
        ("appendonly", "no", "broken", "appendonly yes"),
        ("save", "3600 1", "warning", "last snapshot"),
        ("maxmemory-policy", "allkeys-lru", "warning", "noeviction"),
        ("maxmemory", "1gb", "broken", "noeviction"),
    ]:
        assert advice not in said(on_redis(url), status, "redis")
        cluster.redis.config_set(option, value)
        assert advice in said(on_redis(url), status, "redis")

    path = url.partition("@")[2]
    for wrong in (f"unix://:not-the-password@{path}", f"unix://{path}"):
        words = said(on_redis(wrong), "broken")
        assert "GRADSERVE_REDIS_PASSWORD_FILE" in words
        assert "not-the-password" not in words
    cluster.redis.config_set("requirepass", "")
    assert "no password" in said(on_redis(f"unix://{path}"), "warning")
    cluster.redis.execute_command("ACL SETUSER default -info -config -eval -evalsha")
    assert "refuses INFO" in said(on_redis(f"unix://{path}"), "warning")
    assert "scripts" in said(on_redis(f"unix://{path}"), "broken")
    cluster.kill(cluster.redis_process)
    assert "Start Redis" in said(on_redis(url), "broken")


@pytest.mark.parametrize(("scheme", "advice"), [("redis", "write rediss://"), ("rediss", "write redis://")])
def test_a_redis_that_never_answers(monkeypatch, scheme, advice):
    monkeypatch.setattr(redis, "SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert advice in said(on_redis(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"), "broken")


def test_a_check_that_hangs_is_left_behind():
    hangs, release = threading.Event(), threading.Event()

    def check():
        yield Finding("blobs", "ok", "So far.")
        hangs.set()
        release.wait()

    findings = begin("blobs", check, 0.3, "Wait.")
    assert hangs.wait(60)
    assert [it.status for it in findings] == ["ok", "broken"]
    release.set()


def test_folders_that_cannot_be_written_or_have_no_room(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/v1").touch()
    for name in ("file", "file/blobs", "taken"):
        assert "can write to" in said(check_blobs(Settings(blob_url=str(tmp_path / name))), "broken")
    assert "Make room" in said(check_blobs(Settings(blob_url=str(tmp_path), min_free_bytes=2**60)), "broken")


def test_an_address_that_does_not_answer_is_shown_without_its_password():
    for url in (f"http://ann:hunter2@127.0.0.1:{free_port()}", "ftp://ann:hunter2@127.0.0.1"):
        words = said(check_service(url), "broken", "service")
        assert words
        assert "hunter2" not in words


def test_what_workers_say_of_themselves():
    alike = {"device": "cuda:0", "device_name": "", "threads": 1, "memory_mib": 1, "python": "3"}
    slots = [
        WorkerInfo(id="one", packages={"torch": "2.12.0"}, fault="An ECC error.", **alike),
        WorkerInfo(id="two", packages={"torch": "2.13.0+cpu"}, warnings=["No Landlock."], **alike),
    ]
    findings = list(check_slots(slots))
    assert "one (cuda:0) takes no jobs: An ECC error." in said(findings, "broken")
    assert "two: No Landlock." in said(findings, "warning")
    assert "(2.12.0, 2.13.0)" in said(findings, "warning")
    assert "1 cuda" in said(findings, "ok")
