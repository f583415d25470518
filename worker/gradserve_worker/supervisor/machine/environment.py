"""The environment of a slot's zygote. It is built from nothing, so that no secret is ever in a sandbox's memory."""

import os
import site
from pathlib import Path

from gradserve_worker.supervisor.machine.devices import Device

PASSED_ON = (
    "PATH",
    "LD_LIBRARY_PATH",
    "PYTHONHOME",
    "TZ",
    "OPENBLAS_CORETYPE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
# glibc would hand every large tensor back to the kernel, and fault it in again for the next batch.
# What it does fault in, it takes in huge pages.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def zygote_environment(device: Device, scratch: Path) -> dict[str, str]:
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ} | ALLOCATOR
    if paths := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    if device.shares_cores:
        environment["OMP_WAIT_POLICY"] = "PASSIVE"
    else:  # enough to bridge two operations; the default spins on for milliseconds after a job has ended
        environment["GOMP_SPINCOUNT"] = "30000"
    return environment | {
        "HOME": str(scratch),
        "TMPDIR": str(scratch),
        "USER": "sandbox",  # `getpass` would look in /etc/passwd
        "JOBLIB_MULTIPROCESSING": "0",  # or importing scikit-learn warns that it cannot have processes
        # pandas and scikit-learn import pyarrow, whose allocator's thread would keep a nursery from forking.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",  # the order of a set is the same on every worker
        "OMP_NUM_THREADS": str(device.threads),
        "MKL_NUM_THREADS": str(device.threads),
        # By UUID, since NVML's indices need not be CUDA's.
        "CUDA_VISIBLE_DEVICES": device.gpu.uuid if device.gpu else "",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "CUDA_CACHE_DISABLE": "1",  # or the driver writes to the scratch folder, which ends a shared sandbox
        # transformers is to fetch nothing, and to start no thread that would outlast the job.
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # A sandbox runs no compiler.
        "TORCHDYNAMO_DISABLE": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }
