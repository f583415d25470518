"""What the kinds' methods stand on."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from gradserve._request.inputs import FilePath, Layers, Pickled, Pretrained, Source, Table, Uploaded
from gradserve._request.stored import NamesResult
from gradserve_common.protocol.registry import KINDS

Method = TypeVar("Method", bound=Callable[..., Any])


# torch's types by their shape, so that a job of files imports no torch.
class TorchModule(Protocol):
    def named_parameters(self) -> Any: ...


class TorchDtype(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class TorchOptimizer(Protocol):
    param_groups: list[dict[str, Any]]


ModelLike = TorchModule | Source | Pickled | Layers | Pretrained | FilePath
TensorsLike = Iterable[Any] | Uploaded | Table | FilePath  # a tensor, an array, a nest of them or a loader
ResultLike = NamesResult | str  # an earlier job's result, the job, or its id
FunctionLike = Callable[..., Any] | Source


def runs_its_kind(method: Method) -> Method:
    """It gives its signature and docstring. Only what the caller passed is sent: the service has the defaults."""

    @wraps(method)
    def run(client: Any, /, *args: Any, **kwargs: Any) -> Any:
        return client.run(method.__name__, *args, **kwargs)

    return cast(Method, run)


class Kinds:
    if not TYPE_CHECKING:  # or a misspelt method would pass

        def __getattr__(self, name: str) -> Any:
            """A new kind works before `make kinds` has written its method."""
            if name not in KINDS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            return partial(self.run, name)
