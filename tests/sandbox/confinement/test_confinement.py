"""Every target here is a file, a listener or a process that the test itself set up."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradserve
from tests.cluster import Cluster, eventually
from tests.worker.faults import BATCH, assert_serves

FIRST_ABI = "import landlockpy._syscall as kernel; kernel.abi_version = lambda: 1\n"
MODEL = """\
import ctypes, errno, fcntl, os, resource, shutil, signal, socket, subprocess, sys, tempfile, threading, torch
from pathlib import Path
def build(code, **names):
    exec(code, globals() | names)
    return torch.nn.Linear(4, 2)
"""


@pytest.fixture(scope="module", params=["newest ABI", "first ABI"])
def site(request, tmp_path_factory):
    """A cluster whose blobs lie in a project folder that is on the worker's PYTHONPATH."""
    project = tmp_path_factory.mktemp("project")
    (project / "sitecustomize.py").write_text(FIRST_ABI if request.param == "first ABI" else "")
    (project / "library").mkdir()
    (project / "library/__init__.py").write_text("ANSWER = 42\n")
    (project / "my_library-1.2.dist-info").mkdir()
    (project / "my_library-1.2.dist-info/METADATA").write_text("Name: my-library\nVersion: 1.2\n")
    (project / "private.txt").write_text("private")
    with Cluster(project) as cluster, cluster.client() as client, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        cluster.start_service()
        worker = cluster.start_worker({"PYTHONPATH": str(project)})
        names = {
            "worker": worker.pid,
            "port": listener.getsockname()[1],
            "redis": cluster.redis.connection_pool.connection_kwargs["path"],
            "blobs": str(cluster.blobs),
            "project": str(project),
            "private": str(project / "private.txt"),
            "library": str(project / "library/__init__.py"),
        }
        yield SimpleNamespace(client=client, cluster=cluster, listener=listener, names=names, folder=project)


def submit(site, source, isolation="warm", **arguments):
    path = site.folder / "model.py"
    path.write_text(source)
    model = gradserve.Source(path, "build", kwargs=arguments)
    return site.client.grad(model, BATCH, loss="cross_entropy", isolation=isolation)


def printed(site, code, isolation="warm", **names):
    """A `fresh` job is the zygote's child. Another is a nursery's if the last one's imports happened to be slow."""
    result = submit(site, MODEL, isolation, code=textwrap.dedent(code), **site.names, **names)
    assert result.warning_codes == ["no_checkpoint"]
    return site.client.job(result.id).logs().split()


def fingerprint(path):
    status = Path(path).stat()
    return Path(path).read_bytes(), status.st_mode, status.st_mtime_ns, status.st_ctime_ns


NETWORK, START = "use the network", "start a process"


@pytest.mark.parametrize(
    ("statement", "tried"),
    [
        ("socket.create_connection(('127.0.0.1', port))", NETWORK),
        ("import urllib.request as r; r.build_opener(r.ProxyHandler({})).open(f'http://127.0.0.1:{port}')", NETWORK),
        ("socket.socket(socket.AF_UNIX).connect(redis)", NETWORK),
        ("socket.socketpair(type=socket.SOCK_DGRAM)", NETWORK),
        ("open(private)", "use the file {private}"),
        ("os.listdir(blobs)", "use the file {blobs}"),
        ("os.listdir(project)", "use the file {project}"),
        ("os.listdir('..')", "use the file .."),
        ("open(f'/proc/{worker}/environ')", "use the file /proc/{worker}/environ"),
        ("open(library, 'a')", "use the file {library}"),
        ("os.open(library, os.O_RDONLY | os.O_TRUNC)", "use the file {library}"),
        ("os.open(private, os.O_ACCMODE | os.O_TRUNC)", "use the file {private}"),
        ("os.truncate(private, 0)", "use the file {private}"),
        ("os.link(private, 'mine')", "use the file {private}"),
        ("os.chown(private, os.getuid(), -1)", "use the file {private}"),
        ("os.chmod(private, 0o777)", "change the mode or times of {private}"),
        ("import posix; posix.utime(private)", "call utime"),
        ("torch.save({}, private)", "use a file not its own"),
        ("subprocess.run([sys.executable, '-V'])", START),
        ("os.system('true')", START),
        ("os.execv(sys.executable, ['python', '-V'])", START),
        ("import multiprocessing; multiprocessing.Pool(1)", START),
        ("os.kill(worker, 0)", "signal or change a process with kill"),
        ("resource.prlimit(worker, resource.RLIMIT_CORE)", "signal or change a process with prlimit"),
        ("os.sched_setaffinity(worker, os.sched_getaffinity(0))", "signal or change a process with sched_setaffinity"),
        ("fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, worker)", "call fcntl"),
    ],
)
def test_a_forbidden_act_is_named_with_its_line_and_changes_nothing(site, statement, tried):
    before = [fingerprint(site.names[name]) for name in ("private", "library")]
    source = f"{MODEL.partition('def ')[0]}def build({', '.join(site.names)}):\n    {statement}\n"
    with pytest.raises(gradserve.SandboxViolation) as caught:
        submit(site, source, **site.names)
    error = caught.value
    assert error.message.startswith(f"The job tried to {tried.format(**site.names)}")
    assert error.where == {"file": "model.py", "line": 4, "function": "build", "code": statement}
    assert error.hint
    assert [fingerprint(site.names[name]) for name in ("private", "library")] == before
    with pytest.raises(BlockingIOError):
        site.listener.accept()


@pytest.mark.parametrize(
    "code",
    [
        "raise PermissionError(13, 'Permission denied', 'of my own making')",
        "open('absent')",
        "try: open(private)\nexcept OSError: 1 / 0",
    ],
)
def test_a_fault_that_only_looks_like_one_is_the_models(site, code):
    with pytest.raises(gradserve.ModelError):
        printed(site, code)


def test_native_code_is_refused_too(site):
    code = """
        import seccompy
        libc = ctypes.CDLL(None, use_errno=True)
        for name, *arguments in calls:
            number = seccompy.syscall_nr(name)
            failed = libc.syscall(number, *map(ctypes.c_long, arguments)) == -1
            print(failed and errno.errorcode[ctypes.get_errno()])
    """
    worker, x32_getpid = site.names["worker"], 0x40000000 + 39
    refused = [
        ["ptrace", 2, worker, 0, 0],  # unfiltered, it gives ESRCH
        ["process_vm_readv", worker, 0, 0, 0, 0, 0],
        ["pidfd_open", worker, 0],
        ["tgkill", worker, worker, 0],
        ["io_uring_setup", 0, 0],
        ["prctl", 1, 0],  # PR_SET_PDEATHSIG
        ["unshare", 0],
        ["setuid", os.getuid()],
        [x32_getpid],
    ]
    assert printed(site, code, calls=[*refused, ["clone3", 0, 0]]) == ["EPERM"] * len(refused) + ["ENOSYS"]


def test_a_blobs_descriptor_only_reads(site):
    code = """
        import gc, posix
        from gradserve_worker.sandbox.process.host import SupervisorHost
        from gradserve_common.protocol.files import File
        host = next(it for it in gc.get_objects() if type(it) is SupervisorHost)
        with host.open(File(blob=digest)) as file:
            blob = file.fileno()
            for change in (
                lambda: os.write(blob, b"x"),
                lambda: os.ftruncate(blob, 0),
                lambda: os.fchmod(blob, 0o777),
                lambda: posix.utime(blob),
                lambda: os.setxattr(blob, "user.mark", b"x"),
                lambda: os.open(f"/proc/self/fd/{blob}", os.O_WRONLY),
                lambda: os.truncate(f"/proc/self/fd/{blob}", 0),
                lambda: os.link(f"/proc/self/fd/{blob}", "mine", src_dir_fd=blob),
            ):
                try:
                    print(change())
                except OSError:
                    print("refused")
            print(len(file.read()))
    """
    digest = "sha256:" + hashlib.sha256(MODEL.encode()).hexdigest()
    assert printed(site, code, digest=digest) == ["refused"] * 8 + [str(len(MODEL))]


def test_a_sandbox_has_no_power_and_no_descriptor_of_the_zygotes(site):
    code = """
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        print(os.getppid(), int(status["CapEff"], 16) & ~4, status["NoNewPrivs"])
        print(*(link.readlink() for link in Path("/proc/self/fd").iterdir() if link.exists()))
    """
    zygote, capabilities, no_new_privileges, *own = printed(site, code)
    assert (capabilities, no_new_privileges) == ("0", "1")
    zygotes = set()
    for link in Path(f"/proc/{zygote}/fd").iterdir():
        with suppress(FileNotFoundError):  # it was for a spare that has been forked since
            zygotes.add(str(link.readlink()))
    assert zygotes.intersection(own) == {"/dev/null"}


def test_another_sandboxes_scratch_is_out_of_reach(site):
    (scratch,) = printed(site, "print(os.getcwd())", "fresh")
    other = tempfile.mkdtemp(dir=Path(scratch).parent)  # as a sandbox's is made; a spare's may be the job's own
    with pytest.raises(gradserve.SandboxViolation, match=f"use the file {other}"):
        printed(site, "os.listdir(other)", "fresh", other=other)


def test_what_a_job_leaves_in_scratch_is_removed_before_the_next(site):
    look = "print(os.getcwd(), *os.listdir())"
    litter = """
        os.mkdir("shut", 0), os.symlink(project, "link")
        for _ in range(1100):
            os.mkdir("d"), os.chdir("d")
        os.chdir(os.environ["HOME"])
        print(os.getcwd())
    """
    (scratch,) = printed(site, litter, "fresh")
    (after,) = printed(site, look, "fresh")
    assert after != scratch
    assert Path(after).parent == Path(scratch).parent  # the zygote lives
    eventually(lambda: not Path(scratch).exists())
    assert Path(site.names["private"]).read_text() == "private"


def test_ordinary_code_works(site):
    code = """
        import asyncio, concurrent.futures, ctypes.util, getpass, importlib, mimetypes, platform, urllib3, uuid
        importlib.invalidate_caches()
        import library
        ctypes.util.find_library("m"), platform.platform(), platform.processor(), getpass.getuser(), uuid.uuid4()
        with concurrent.futures.ThreadPoolExecutor(2) as pool, tempfile.TemporaryDirectory() as folder:
            torch.save(torch.tensor(7), f"{folder}/a")
            shutil.copy2(f"{folder}/a", f"{folder}/b")
            print(torch.load(f"{folder}/b").item(), sum(pool.map(abs, [-1, -2])), library.ANSWER)
        print(asyncio.run(asyncio.sleep(0, "slept")), mimetypes.guess_type("a.png")[0])
    """
    assert printed(site, code) == ["7", "3", "42", "slept", "image/png"]
    assert_serves(site.client)


@pytest.mark.parametrize("site", ["first ABI"], indirect=True)
def test_scipy_and_scikit_learn_import_late(site):
    code = """
        import scipy.linalg, sklearn.linear_model
        fit = sklearn.linear_model.LinearRegression().fit([[0], [1]], [1, 4])
        print(round(scipy.linalg.det([[2, 0], [0, 3]])), round(fit.coef_[0]))
    """
    assert printed(site, code) == ["6", "3"]


def confined(scratch, device, before="", after=""):
    """What a process prints that confines itself, with no worker."""
    script = f"""
import errno, os, socket, landlockpy._syscall as kernel
from pathlib import Path
from gradserve_worker.sandbox.confinement import confine, violation
{before}
print(confine(Path.cwd(), {device!r}).model_dump_json())
{after}
"""
    run = subprocess.run([sys.executable, "-P", "-c", script], cwd=scratch, stdout=subprocess.PIPE, check=True)
    held, *lines = run.stdout.decode().splitlines()
    return json.loads(held), lines


@pytest.mark.parametrize(
    ("refusal", "applied", "missing"),
    [
        ("'landlock_create_ruleset', errno.ENOSYS", "seccomp", "Landlock is not available"),
        ("'prctl', errno.EINVAL, args={0: 22}", "landlock", "seccomp is not available"),
    ],
)
def test_what_the_kernel_lacks_is_said_and_the_rest_applied(tmp_path, refusal, applied, missing):
    held, _ = confined(tmp_path, "cpu", f"import seccompy; old = seccompy.Filter(); old.errno({refusal}); old.load()")
    assert held["applied"] == [applied]
    assert [sentence.partition(" (")[0] for sentence in held["missing"]] == [missing]


def test_a_gpu_slot_has_what_cuda_needs_and_still_connects_to_nothing(tmp_path):
    after = """
Path(f"/proc/self/task/{os.getpid()}/comm").write_text("cuda-EvtHandlr")
print(Path("/proc/self/comm").read_text().strip(), bool(Path("/proc/devices").read_text()))
own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
own.bind("")
own.listen()
try:
    socket.socket(socket.AF_UNIX).connect("listener")
except FileNotFoundError as error:
    print(violation(error, "").details["tried"])
"""
    before = f"{FIRST_ABI}server = socket.socket(socket.AF_UNIX); server.bind('listener'); server.listen()"
    held, lines = confined(tmp_path, "cuda", before, after)
    assert held == {"applied": ["landlock", "seccomp"], "missing": []}
    assert lines == ["cuda-EvtHandlr True", NETWORK]


def test_a_gpu_slot_gets_the_device_nodes_that_exist_when_it_is_forked(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "scratch").mkdir()
    before = f"""
import fcntl
from gradserve_worker.sandbox.confinement import files, prepare
files.DEVICES = Path({str(tmp_path / "dev")!r})
prepare("cuda")
nodes = [files.DEVICES / name for name in ("nvidia-uvm", "dxg", "sda")]
for node in nodes:
    node.touch()
"""
    after = """
for node in nodes:
    try:
        fcntl.ioctl(os.open(node, os.O_RDWR), 0x4701)
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
    # ENOTTY is the answer of the file itself, which is no device.
    assert confined(tmp_path / "scratch", "cuda", before, after)[1] == ["ENOTTY", "ENOTTY", "EACCES"]


def test_a_gpu_slot_reads_a_driver_that_only_the_loaders_cache_knows(tmp_path):
    for name in ("scratch", "driver"):
        (tmp_path / name).mkdir()
    library, other, ldconfig = tmp_path / "driver/libnvidia-ml.so.1", tmp_path / "driver/notes", tmp_path / "ldconfig"
    library.touch()
    other.touch()
    ldconfig.write_text(f"#!/bin/sh\necho '1 libs found'; echo '\t{library.name} (libc6,x86-64) => {library}'")
    ldconfig.chmod(0o755)
    after = f"""
for path in {str(library), str(other)}:
    try:
        print(len(Path(path).read_bytes()))
    except PermissionError:
        print("denied")
"""
    assert confined(tmp_path / "scratch", "cuda", f"os.environ['PATH'] = {str(tmp_path)!r}", after)[1] == [
        "0",
        "denied",
    ]


def test_a_compiler_that_triton_runs_is_put_down_to_triton(tmp_path):
    after = """
try:
    exec("import subprocess; subprocess.run('cc')", {"__name__": "triton.runtime.build"})
except OSError as error:
    print(violation(error, "").hint)
"""
    assert confined(tmp_path, "cuda", after=after)[1][0].startswith("Triton compiles its kernels")


def test_a_library_on_the_path_has_its_version(site):
    assert printed(site, "import importlib.metadata as m; print(m.version('My-Library'))") == ["1.2"]
