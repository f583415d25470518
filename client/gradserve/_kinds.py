"""One method for each kind of job, written once for both clients."""

import inspect
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from gradserve._results.base import (
    CheckResult,
    DensityResult,
    DeqResult,
    DiagonalResult,
    EigenResult,
    ForwardResult,
    GradResult,
    HvpResult,
    InfluenceResult,
    Interp1dResult,
    InvertibleResult,
    JacobianResult,
    JvpResult,
    ProbeResult,
    Result,
    SolveResult,
    TraceResult,
)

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
    def __get__(self, client: "AsyncClient", owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self._run.__get__(client, owner)


def returns(_: type[R]) -> Callable[[Callable[Concatenate[Any, P], Fields]], Kind[P, R]]:
    return Kind


class Kinds:
    @returns(ForwardResult)
    def forward(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The model's output, with the batches joined on axis 0. In train mode, its buffers too."""
        return {"model": model, "data": data, **fields}

    @returns(GradResult)
    def grad(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The gradient of `loss` (or `objective`) over `data`, by `wrt`: "params", "input" or "both".

        `spread=N` shares the batches among N jobs, here and in `hvp`.
        """
        return {"model": model, "data": data, **fields}

    @returns(JvpResult)
    def jvp(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The output, and its derivative along `vector` (the parameters) and/or `input_vector`."""
        return {"model": model, "data": data, **fields}

    @returns(JacobianResult)
    def jacobian(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The derivative of each sample's output by its input."""
        return {"model": model, "data": data, **fields}

    @returns(HvpResult)
    def hvp(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The Hessian (or another `matrix`) of `loss` over `data`, times `vector` and/or `input_vector`.

        A vector is a mapping by parameter name, a list in that order, or one flat tensor. Stack several on axis 0.
        """
        return {"model": model, "data": data, **fields}

    @returns(EigenResult)
    def eigen(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The `k` most extreme eigenvalues of `matrix`, with their eigenvectors and residuals."""
        return {"model": model, "data": data, **fields}

    @returns(TraceResult)
    def trace(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """An estimate of the trace of `matrix`, with its standard error, from `max_products` products."""
        return {"model": model, "data": data, **fields}

    @returns(DiagonalResult)
    def diagonal(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """An estimate of the diagonal of `matrix`, from `max_products` products."""
        return {"model": model, "data": data, **fields}

    @returns(DensityResult)
    def density(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """An estimate of the density of the eigenvalues of `matrix`, from `steps` times `probes` products."""
        return {"model": model, "data": data, **fields}

    @returns(SolveResult)
    def solve(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """(`matrix` + `damping`·I)⁻¹ times `vector`."""
        return {"model": model, "data": data, **fields}

    @returns(InfluenceResult)
    def influence(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """For each sample, ∇lossᵢ · (`matrix` + `damping`·I)⁻¹ ∇loss(`query`). `query` is one batch."""
        return {"model": model, "data": data, **fields}

    @returns(DeqResult)
    def deq(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The fixed point of the cell `model(z, x)`, and the gradient of `loss` through it. Takes `DEQ`'s options."""
        return {"model": model, "data": data, **fields}

    @returns(InvertibleResult)
    def invertible(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The gradient of `loss` through a model with `inverse`, or a `Sequential` of such, storing no activations."""
        return {"model": model, "data": data, **fields}

    @returns(Interp1dResult)
    def interp1d(self, /, x: Any, y: Any, xnew: Any, grad_output: Any = None, **fields: Any) -> Fields:
        """The line through `x` and `y`, at `xnew`, and the gradient by each: of its sum, without `grad_output`."""
        batch = {"x": x, "y": y, "xnew": xnew} | ({} if grad_output is None else {"grad_output": grad_output})
        return {"data": batch, **fields}

    @returns(ProbeResult)
    def probe(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """The gradient at the outputs of the modules that `taps` match. `replace` gives some of them anew, by name."""
        return {"model": model, "data": data, **fields}

    @returns(CheckResult)
    def check(self, /, model: Any, data: Any, **fields: Any) -> Fields:
        """Whether the model's derivatives are right, against finite differences in float64, and if not, where."""
        return {"model": model, "data": data, **fields}


def fields_of(kind: str, args: tuple[Any, ...], kwargs: Fields) -> Fields:
    method = vars(Kinds).get(kind)
    if isinstance(method, Kind) and (args or "data" not in kwargs):  # a `data` by name is the job's own field
        return method.fields(None, *args, **kwargs)
    # The service may be newer than we are. If it is not, it says which kinds there are.
    return dict(zip(("model", "data"), args, strict=False)) | kwargs
