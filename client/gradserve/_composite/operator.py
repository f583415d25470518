"""A curvature matrix on the service, as SciPy's `LinearOperator`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradserve._composite.series import Run, Series
from gradserve._request.arguments import make_request
from gradserve._request.request import JobRequest
from gradserve.errors import RequestError

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

REFUSED_FIELDS = ("vector", "input_vector", "wrt", "per_sample", "spread")


def operator(run: Run, /, *, matrix: object = None, damping: object = None, **fields: Any) -> "LinearOperator":
    try:
        from scipy.sparse.linalg import LinearOperator
    except ImportError as error:
        raise ImportError("client.operator needs SciPy. Install it with `pip install scipy`.") from error
    if refused := [name for name in REFUSED_FIELDS if fields.get(name) is not None]:
        raise RequestError(
            f"{refused[0]}: an operator multiplies flat vectors of the parameters, each product in one job. "
            "Leave the field out, or call client.hvp."
        )
    jobs = Series(run, make_request("grad", **fields), is_lasting=True)
    remote = _Matrix(jobs, make_request("hvp", matrix=matrix, damping=damping), fields.get("params") is not None)
    times = remote.times
    return LinearOperator((remote.size,) * 2, times, rmatvec=times, matmat=times, rmatmat=times, dtype=remote.dtype)


class _Matrix:
    def __init__(self, jobs: Series, product: JobRequest, has_params: bool) -> None:
        self._jobs, self._product = jobs, product
        # Only a worker knows the parameters of a model in files, and which of them `params` chooses.
        result = jobs.run(make_request("grad"))
        unasked = () if has_params else result.values.get("loss_parameters", ())
        gradient = {name: part for name, part in result.grad.items() if name not in unasked}
        if complex_ones := [name for name, part in gradient.items() if part.is_complex()]:
            raise RequestError(
                f"model: {complex_ones[0]} is complex, so the products are not linear over the complex numbers, "
                "as SciPy would take them to be. Leave it out of params, or call client.hvp."
            )
        self.size = sum(part.numel() for part in gradient.values())
        is_double = any(part.dtype is torch.float64 for part in gradient.values())
        self.dtype = np.dtype(np.float64 if is_double else np.float32)

    def times(self, columns: NDArray[Any]) -> NDArray[Any]:
        rows = np.asarray(columns).reshape(self.size, -1).T
        rows = rows.astype(np.result_type(rows.dtype, self.dtype), copy=False)
        if not np.iscomplexobj(rows):
            return self._times_rows(rows).T
        real, imaginary = np.split(self._times_rows(np.concatenate([rows.real, rows.imag])), 2)
        return np.transpose(real + 1j * imaginary)

    def _times_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        if not len(rows):
            return rows.copy()
        # A power of two changes no digit, and brings a vector into the range of a narrower dtype.
        _, exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))
        vectors = np.ldexp(rows, -exponents).astype(self.dtype, copy=False)
        parts = self._jobs.run(self._product.joined(make_request("hvp", vector=vectors))).hvp.values()
        products = torch.cat([part.reshape(len(rows), -1).to(getattr(torch, self.dtype.name)) for part in parts], 1)
        scaled: NDArray[Any] = np.ldexp(products.numpy().astype(rows.dtype, copy=False), exponents)
        return scaled
