"""Tells a library's wrapper that the user applied from one that the libraries applied themselves."""

import ast
import re
import sys
from functools import _lru_cache_wrapper
from types import FunctionType

import torch

from gradserve_common.wire.modules.origins import is_library
from gradserve_common.wire.modules.patches.authors import layers_of, module_of, package_of, undressed
from gradserve_common.wire.modules.patches.declarations import Declaration, Owner, dotted, text_of
from gradserve_common.wire.modules.patches.names import is_another, written_as

# A library that wraps its own functions does the same on the worker. These wrappers are for users to apply.
_USERS_DECORATORS = re.compile(r"\.(decorate_context|generator_context|decorate_autocast)$|^ContextDecorator\.")
# From torch 2.16 the wrappers in this file bear the name of their context, such as `no_grad`.
_CONTEXT_WRAPPERS_FILE = torch.no_grad()(lambda: None).__code__.co_filename
# These wrap the functions of other libraries, to watch or to compile them.
_ONLOOKERS = {"torch", "transformers", "lightning", "lightning_fabric", "pytorch_lightning", "lightning_utilities"}
_ONLOOKERS |= {"huggingface_hub", "kernels", "typing_extensions", "IPython", "wandb", *sys.stdlib_module_names}


def is_wrapped_anew(owner: Owner, value: object, declarations: list[Declaration]) -> bool:
    """As in `F.relu = torch.no_grad()(F.relu)`, which keeps the function's name."""
    wrappers = layers_of(value)[:-1]
    if not wrappers or not all(
        isinstance(declaration, ast.FunctionDef) or is_documented(declaration) for declaration in declarations
    ):
        return False
    declared = max((len(getattr(declaration, "decorator_list", ())) for declaration in declarations), default=0)
    return any(_is_for_users(wrapper, owner) for wrapper in wrappers[: max(len(wrappers) - declared, 0)])


def is_set_by_its_author(name: str, value: object) -> bool:
    """As `torch.compile` replaces `Module.__init__`. The worker's library does the same, when it needs to."""
    function = undressed(value)
    if type(function) is not FunctionType or not _is_onlooker(package_of(function)):
        return False
    own_name = function.__code__.co_name
    if re.search(rf"\.{name} = \(?\s*{own_name}\b", text_of(module_of(function))):
        return True
    is_wrapper = "<locals>" in written_as(function) and own_name != "<lambda>"
    return is_wrapper and not _USERS_DECORATORS.search(written_as(function)) and not is_another(name, value)


def is_documented(declaration: Declaration) -> bool:
    return isinstance(declaration, ast.Call) and "".join(dotted(declaration.func)).endswith("add_docstr")


def _is_for_users(wrapper: object, owner: Owner) -> bool:
    if type(wrapper) is _lru_cache_wrapper or _USERS_DECORATORS.search(written_as(wrapper)):
        return True
    if type(wrapper) is FunctionType and wrapper.__code__.co_filename == _CONTEXT_WRAPPERS_FILE:
        return True
    package = package_of(wrapper)
    return is_library(package) and package != package_of(owner) and not _is_onlooker(package)


def _is_onlooker(package: str) -> bool:
    return package in _ONLOOKERS or package.startswith("gradserve")
