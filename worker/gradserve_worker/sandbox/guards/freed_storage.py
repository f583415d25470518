"""Stops a job from using a tensor whose storage it has freed, which is a SIGSEGV or silently wrong numbers."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.wire.torch_internals import OPERATOR_CLASSES
from gradserve_worker.locating import Frame, Place, locate, stack_from
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.faults.dispatch import EachOperator, storage_of, tensors_in
from gradserve_worker.sandbox.guards.misuse import Misuse
from gradserve_worker.sandbox.torch_internals import running_node, schema_of

# These take only the shape, dtype and device of their first operand, or give it new memory.
IGNORE_FIRST_OPERAND = frozenset(
    {"set_", "resize_", "resize_as_", "record_stream", "is_pinned", "is_same_size", "is_set_to", "detach_"}
    | {f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
    | {f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full")}
)
IGNORE_ALL_OPERANDS = frozenset({"is_same_size", "is_set_to", "_has_compatible_shallow_copy_type"})
# Methods that reach the memory without an operator, and whether it can be written through what they return.
DIRECT_ACCESS = {"numpy": True, "__dlpack__": True, "tolist": False}
HINT = (
    "Refill the storage before anything reads the tensor, the backward pass included, or do not free it. To keep no "
    "activations, use gradserve_layers.Reversible or kind invertible, which never touch your tensors."
)


class StartAgain(BaseException):
    """Not an `Exception`, so that a job's handlers let it by."""


class FreedStorage(Misuse):
    def __init__(self, operation: str, tensor: Tensor, freed_by: list[Frame], *, regrown: bool) -> None:
        node = running_node()
        self.node: str | None = None if node is None else node.name()
        self.operation, self.shape, self.freed_by, self.regrown = operation, list(tensor.shape), freed_by, regrown
        super().__init__(f"{operation} was given a tensor whose storage was freed.")

    def describe(self, raised: Place, code: Mapping[str, Code]) -> tuple[JobFailure, Place]:
        freed = locate(self.freed_by, code)
        during = f" during the backward pass, at {self.node}," if self.node else ""
        message = (
            f"A tensor of shape {self.shape} was used by {self.operation}{raised.phrase}{during} after its storage "
            f"was freed{freed.phrase}{', and grown again but not refilled' if self.regrown else ''}."
        )
        details = {"operation": self.operation, "shape": self.shape, "node": self.node}
        failure = JobFailure("freed_storage", message, HINT, **details, freed_at=freed.where and dict(freed.where))
        return failure, raised if raised.where else freed


@dataclass
class _Shrunk:
    by: list[Frame]
    is_blank: bool  # it lost all its bytes, and nothing has written to it since


class StorageGuard:
    def __init__(self, found: list[Misuse]) -> None:
        self._found = found
        self._shrunk: WeakKeyDictionary[UntypedStorage, _Shrunk] = WeakKeyDictionary()
        self._is_checking = False
        self.is_needed = False

    def install(self) -> None:
        """The typed storages' `resize_` and `_resize_` come through here too."""
        resize = UntypedStorage.resize_

        def resize_(storage: UntypedStorage, size: int) -> Any:
            if size >= storage.nbytes() or not storage.resizable():
                return resize(storage, size)
            if not self._is_checking:
                # A mode that is entered here would end with the enclosing backward node or mode.
                self.is_needed = True
                raise StartAgain
            self._shrunk[storage] = _Shrunk(stack_from(sys._getframe(1)), is_blank=size == 0)
            return resize(storage, size)

        UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]

    @contextmanager
    def checking(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, may_write in DIRECT_ACCESS.items():
                undo.enter_context(_replaced(name, self._checked_method(name, may_write)))
            undo.enter_context(_replaced("data_ptr", self._trusting(Tensor.data_ptr)))
            undo.enter_context(EachOperator(self._checked_operator))
            self._is_checking = True
            try:
                yield
            finally:
                self._is_checking = False
                self._shrunk.clear()

    def _checked_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        suspects = [tensor for tensor in tensors_in((args, kwargs)) if self._record_of(tensor)] if self._shrunk else []
        if not suspects or not isinstance(operator, OPERATOR_CLASSES):
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if operator.is_view or name in IGNORE_ALL_OPERANDS:
            try:
                return operator(*args, **kwargs)
            except RuntimeError:  # some views do look at the storage's size
                for tensor in suspects:
                    self._check(name, tensor, may_write=True)
                raise
        arguments = schema_of(operator).arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        for argument in arguments[name in IGNORE_FIRST_OPERAND :]:
            for tensor in tensors_in(given.get(argument.name)):
                self._check(name, tensor, may_write=bool(argument.alias_info and argument.alias_info.is_write))
        return operator(*args, **kwargs)

    def _checked_method(self, name: str, may_write: bool) -> Callable[..., Any]:
        method = getattr(Tensor, name)

        def checked(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._check(name, tensor, may_write=may_write)
            return method(tensor, *args, **kwargs)

        return checked

    def _trusting(self, data_ptr: Callable[[Tensor], int]) -> Callable[[Tensor], int]:
        """Native code may refill a storage through its address."""

        def address(tensor: Tensor) -> int:
            if (record := self._record_of(tensor)) and tensor.untyped_storage().nbytes():
                record.is_blank = False
            return data_ptr(tensor)

        return address

    def _check(self, operation: str, tensor: Tensor, *, may_write: bool) -> None:
        record = self._record_of(tensor)
        if record is None or not tensor.numel():
            return
        last = tensor.storage_offset() + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        fits = (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()
        if not fits or (record.is_blank and not may_write):
            self._found.append(FreedStorage(operation, tensor, record.by, regrown=fits))
            raise self._found[-1]
        record.is_blank = False

    def _record_of(self, tensor: Tensor) -> _Shrunk | None:
        storage = storage_of(tensor)
        return None if storage is None else self._shrunk.get(storage)


@contextmanager
def _replaced(name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(Tensor).get(name)
    setattr(Tensor, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(Tensor, name)
        else:
            setattr(Tensor, name, own)
