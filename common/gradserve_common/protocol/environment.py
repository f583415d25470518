"""The environment variables of a job: those that it is sent, and those that stayed with its sender."""

import base64
import hashlib
import re
from collections.abc import Iterable

NAME_PATTERN = r"^[^=\x00]{1,200}$"
_MARK_BYTES = 6
# What describes the worker's machine and process, or holds a sandbox to its limits.
_SANDBOXES_OWN = re.compile(
    r"HOME|PATH|PWD|USER|LOGNAME|TMPDIR|TEMP|TMP|TZ|LANG|LC_\w+|(LD|MALLOC|GLIBC|OMP|GOMP|MKL|OPENBLAS|CUDA|NVIDIA)_\w+"
    r"|PYTHON\w+|PYTORCH_(\w*ALLOC_CONF|NVML_BASED_CUDA_CHECK)|USE_PYTORCH_KERNEL_CACHE|TORCHDYNAMO_DISABLE"
    r"|TORCH_DISABLE_NATIVE_JIT|JOBLIB_MULTIPROCESSING|USE_HUB_KERNELS|MAX_ARCHIVE_(BYTES|FILES)|TORCHINDUCTOR_CACHE_DIR"
    r"|JE_ARROW_MALLOC_CONF"
    r"|HF_(HUB_OFFLINE|HUB_DISABLE_PROGRESS_BARS|DEACTIVATE_ASYNC_LOAD)"
)


def is_sandboxes_own(name: str) -> bool:
    return _SANDBOXES_OWN.fullmatch(name) is not None


def marks_of(names: Iterable[str]) -> str:
    """Short digests, by which a worker can tell that a name is among these, and cannot list them."""
    return "".join(sorted(map(_mark, names)))


def is_marked(name: str, marks: str) -> bool:
    mark = _mark(name)
    return any(marks.startswith(mark, start) for start in range(0, len(marks), len(mark)))


def _mark(name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).digest()
    return base64.urlsafe_b64encode(digest[:_MARK_BYTES]).decode()
