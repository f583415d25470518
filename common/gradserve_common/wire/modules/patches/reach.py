"""Where a survey goes: which modules and classes count, and which names a function may lead to."""

import dis
import re
import sys
from enum import Enum
from types import CodeType, ModuleType

from gradserve_common.wire.modules.origins import is_library

# These hold the state of this process and its devices, or tools, and none of a model's arithmetic.
_MACHINERY = re.compile(
    r"torch\.(_(?!(tensor|VF|C|C\._(nn|linalg|special|fft))$)\w+|utils\.(?!checkpoint)\w+|accelerator|amp|backends|"
    r"autograd\.(grad_mode|graph|profiler)|compiler|cpu|cuda|distributed|export|fx|jit|library|mps|mtia|nested\.\w+|"
    r"onnx|overrides|profiler|serialization|testing|xpu)\b|transformers\.generation\.continuous_batching|"
    r"transformers\.(utils\.(?!generic|output_capturing)\w+|quantizers|dynamic_module_utils|models\.auto)\b|"
    r"(gradserve|gradserve_common|gradserve_worker|huggingface_hub|kernels|tqdm|typing_extensions|packaging)\b"
)
NUMERICAL = {"math", "cmath", "random"}  # of Python's own
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_IMPORT = dis.opmap["IMPORT_NAME"]


def holds_arithmetic(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package in NUMERICAL
    return not _MACHINERY.match(module_name) and is_library(module_name)


def is_frozen(cls: type) -> bool:
    """An enum, or written in C or C++."""
    return issubclass(cls, Enum) or type(cls).__name__ == "pybind11_type" or bool(cls.__flags__ & _IMMUTABLE)


def mentions(code: CodeType) -> tuple[set[str], bool]:
    """The names in it, and whether it imports."""
    names, imports = set(code.co_names), _IMPORT in code.co_code[::2]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_imports = mentions(constant)
            names, imports = names | inner_names, imports or inner_imports
    return names, imports


def imported(home: ModuleType, names: set[str]) -> list[ModuleType]:
    """The modules that an import in a function's body may name, absolutely or relatively."""
    path = home.__name__.split(".")
    spelled = (".".join([*path[:depth], name]) for depth in range(len(path) + 1) for name in sorted(names))
    return [sys.modules[name] for name in spelled if sys.modules.get(name) and holds_arithmetic(name)]
