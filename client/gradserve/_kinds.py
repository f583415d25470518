"""One method for each kind of job, written once for both clients."""

import inspect
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from gradserve._results import GradResult, HvpResult, Result

if TYPE_CHECKING:
    from gradserve._async_client import AsyncClient
    from gradserve._client import Client

P = ParamSpec("P")
R = TypeVar("R", bound=Result)
Fields = dict[str, Any]


class Kind(Generic[P, R]):
    """Turns a method that gives a job's fields into one that runs the job, to be awaited on an `AsyncClient`."""

    def __init__(self, fields: Callable[Concatenate[Any, P], Fields]) -> None:
        @wraps(fields)
        def run(client: "Client", /, *args: Any, **kwargs: Any) -> Any:
            return client.run(fields.__name__, *args, **kwargs)

        run.__signature__ = inspect.signature(fields).replace(return_annotation=Result)  # type: ignore[attr-defined]
        self.fields, self._run = fields, run

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Awaitable[R]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self._run.__get__(client, owner)


def returns(_: type[R]) -> Callable[[Callable[Concatenate[Any, P], Fields]], Kind[P, R]]:
    return Kind


class Kinds:
    @returns(GradResult)
    def grad(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The gradient of `loss` (or `objective`) over `data`, by `wrt`: "params", "input" or "both"."""
        return {"model": model, "data": data, **fields}

    @returns(HvpResult)
    def hvp(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The Hessian of `loss` (or `objective`) over `data`, times `vector` and/or `input_vector`.

        A vector is a mapping by parameter name, a list in that order, or one flat tensor. Stack several on axis 0.
        """
        return {"model": model, "data": data, **fields}


def fields_of(kind: str, args: tuple[Any, ...], kwargs: Fields) -> Fields:
    method = vars(Kinds).get(kind)
    if isinstance(method, Kind):
        return method.fields(None, *args, **kwargs)
    # The service may be newer than we are. If it is not, it says which kinds there are.
    return dict(zip(("model", "data"), args, strict=False)) | kwargs
