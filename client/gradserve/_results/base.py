"""What jobs return."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from gradserve._results import summary as summary
from gradserve._results.plot import Plot
from gradserve.errors import RequestError
from gradserve_common.protocol.plots import WHICH_HAVE_PLOTS, read_plot
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.text import plain

if TYPE_CHECKING:
    from torch import Tensor, nn


class Result:
    """Each of the job's values and tensors is an attribute. Tensors are on the CPU."""

    _plot: str | None = None  # for a result that was pickled without one

    def __init__(self, record: JobRecord, tensors: dict[str, Any], plot: str | None = None) -> None:
        self._plot = plot
        self.id = record.id
        self.record = record
        self.values = record.values
        self.tensors = tensors
        self.warnings = record.warnings
        self.warning_codes = record.warning_codes
        self.stats = record.stats

    def __getattr__(self, name: str) -> Any:
        returned = self._returned()
        if name not in returned:
            raise AttributeError(f"This result has no {name!r}. It has: {', '.join(returned)}.")
        return returned[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._returned()]

    def __repr__(self) -> str:
        shown = {name: it for name, it in self.values.items() if isinstance(it, float | bool) or name == "eigenvalues"}
        numbers = [f"{name}={summary.brief(value)}" for name, value in shown.items() if name not in summary.UNSHOWN]
        arrays = [name for name in self.tensors if name not in shown]
        warnings = [f"warnings={self.warnings}"] if self.warnings else []
        codes = [code for code, _ in summary.findings(self.record)]
        findings = [f"findings={summary.brief(codes)}"] if codes else []
        return plain(f"<{type(self).__name__} {self.id}: {', '.join([*numbers, *arrays, *findings, *warnings])}>")

    def __str__(self) -> str:
        return summary.as_text(self.record)

    def _repr_html_(self) -> str:
        return summary.as_html(self.record)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """For IPython in a terminal. Inside a list or a dict it keeps to one line."""
        printer.text(str(self) if len(getattr(printer, "stack", ())) == 1 else repr(self))

    def plot(self, path: str | PathLike[str] | None = None) -> Plot:
        """The job's plot, which shows itself in a notebook. With a path, it is saved as SVG, PNG or PDF too."""
        if (data := read_plot(self._plot)) is None:
            why = "It is from a newer gradserve: upgrade." if self.record.has_plot else WHICH_HAVE_PLOTS
            raise RequestError(f"This {self.record.kind} result has no plot. {why}", code="not_found")
        plot = Plot(data)
        if path is not None:
            plot.save(path)
        return plot

    def apply(self, model: "nn.Module", loss: object = None) -> None:
        """Write the gradient into the model's `.grad`, and the buffers into its buffers, each on its own device.

        Give the `loss`, or the objective, too if it has parameters of its own.
        """
        from gradserve._results.apply import apply

        apply(self.tensors, model, self.values.get("loss_parameters", ()), loss)

    def _returned(self) -> dict[str, Any]:
        return {**vars(self).get("values", {}), **vars(self).get("tensors", {})}


class ForwardResult(Result):
    """`buffers` in train mode."""

    output: Any
    buffers: "dict[str, Tensor]"
    reports: dict[str, Any]


class JvpResult(ForwardResult):
    """`jvp` is nested like `output`."""

    jvp: Any


class JacobianResult(Result):
    """`jacobian` has the shape (samples, *output, *input)."""

    jacobian: Any
    reports: dict[str, Any]


class CheckResult(Result):
    """Each finding is a dict shaped like an error: `code`, `message`, `hint`, `where` and `details`."""

    ok: bool
    findings: list[dict[str, Any]]


class LossResult(Result):
    loss: float
    loss_weight: float | None
    parameters: list[str]
    reports: dict[str, Any]


class GradResult(LossResult):
    """`grad` unless `wrt="input"`; `input_grad` unless `wrt="params"`; `buffers` in train mode."""

    grad: "dict[str, Tensor]"
    input_grad: Any
    buffers: "dict[str, Tensor]"


class HvpResult(LossResult):
    """`hvp` unless `wrt="input"`; `input_hvp` unless `wrt="params"`."""

    hvp: "dict[str, Tensor]"
    input_hvp: Any


class MatrixResult(LossResult):
    products: int


class EigenResult(MatrixResult):
    """The most extreme comes first. Eigenvectors are stacked on a new first axis."""

    eigenvalues: "Tensor"
    eigenvectors: "dict[str, Tensor]"
    residuals: "Tensor"


class TraceResult(MatrixResult):
    """An estimate, its standard error, and each parameter's part of it."""

    trace: float
    std_error: float
    per_parameter: dict[str, float]


class DiagonalResult(MatrixResult):
    """An estimate, shaped like the parameters."""

    diagonal: "dict[str, Tensor]"


class DensityResult(MatrixResult):
    """`density` on `grid`, smoothed from the quadrature's `nodes` and `weights`."""

    grid: "Tensor"
    density: "Tensor"
    nodes: "Tensor"
    weights: "Tensor"


class SolveResult(MatrixResult):
    """`residual` is relative to the vector."""

    solution: "dict[str, Tensor]"
    residual: float


class InfluenceResult(MatrixResult):
    """A score for each sample, in order."""

    scores: "Tensor"
    residual: float


class DeqResult(GradResult):
    """`output` is the fixed point."""

    output: Any


class InvertibleResult(GradResult):
    """`reconstruction_error` is that of the rebuilt input."""

    output: Any
    reconstruction_error: float


class Interp1dResult(Result):
    """`input_grad` has `x`, `y` and `xnew`."""

    output: "Tensor"
    input_grad: "dict[str, Tensor]"


class ProbeResult(GradResult):
    """The gradient at each tap, and the taps that the loss does not reach."""

    taps: "dict[str, Tensor]"
    unreached: list[str]


RESULT_TYPES: dict[str, type[Result]] = {
    "forward": ForwardResult,
    "jvp": JvpResult,
    "jacobian": JacobianResult,
    "check": CheckResult,
    "grad": GradResult,
    "hvp": HvpResult,
    "eigen": EigenResult,
    "trace": TraceResult,
    "diagonal": DiagonalResult,
    "density": DensityResult,
    "solve": SolveResult,
    "influence": InfluenceResult,
    "deq": DeqResult,
    "invertible": InvertibleResult,
    "interp1d": Interp1dResult,
    "probe": ProbeResult,
}
