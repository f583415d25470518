import pytest

from gradserve_common import cgroups
from gradserve_common.settings import GIB, Settings
from gradserve_worker.supervisor.machine.devices import plan_devices

LAYOUTS = {
    "a container, version 2": ("0::/", {"memory.max": GIB, "cpu.max": "150000 100000"}),
    "a container, version 1": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
        {"memory/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
    ),
    "a systemd unit in a tighter slice": (
        "0::/lab.slice/worker.service",
        {
            "lab.slice/memory.max": GIB,
            "lab.slice/cpu.max": "max 100000",
            "lab.slice/worker.service/memory.max": 2 * GIB,
            "lab.slice/worker.service/cpu.max": "200000 100000",
            "other.slice/memory.max": 1,
        },
    ),
}


def machine(root, membership, limits):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limits_are_found(tmp_path, layout):
    root = machine(tmp_path, *LAYOUTS[layout])
    assert (min(cgroups.memory_limits(root)), min(cgroups.core_limits(root))) == (GIB, 2)


@pytest.mark.parametrize("layout", ["a container, version 1", "a container, version 2"])
def test_a_process_that_cannot_read_its_groups_name_finds_the_containers_limit(tmp_path, layout):
    root = machine(tmp_path, *LAYOUTS[layout])
    (root / "proc/self/cgroup").unlink()
    assert list(cgroups.memory_limits(root)) == [GIB]


def test_no_limit_is_not_taken_for_one(tmp_path):
    assert list(cgroups.memory_limits(tmp_path)) == []
    limits = {"memory.max": "max", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    root = machine(tmp_path, "1:cpu:/\n0::/", limits)
    assert [*cgroups.memory_limits(root), *cgroups.core_limits(root)] == []


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/lab/worker", {"lab/memory.events": "oom_kill 9", "lab/worker/memory.events": "oom 5\noom_kill 2"}),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2"}),
    ],
)
def test_the_kernels_kills_in_our_own_group_are_counted(tmp_path, membership, files):
    assert cgroups.memory_kills(tmp_path) == 0
    assert cgroups.memory_kills(machine(tmp_path, membership, files)) == 2


def test_the_slots_share_the_containers_memory(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [1000 * 2**20])
    assert [slot.memory_mib for slot in plan_devices(Settings(device="cpu", cpu_slots=2))] == [400, 400]
