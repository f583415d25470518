"""What jobs return."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradserve._results import summary
from gradserve._results.plot import Plot, Tokenizer, with_words
from gradserve._results.writing import as_saved, whole_or_absent
from gradserve.errors import RequestError
from gradserve_common.protocol.plots import WHICH_HAVE_PLOTS, read_plot
from gradserve_common.protocol.records import JobRecord
from gradserve_common.protocol.text import plain

if TYPE_CHECKING:
    from torch import nn


class Result:
    """Each of the job's values and tensors is an attribute. Tensors are on the CPU.

    It can be given to a later job, which then reads the service's own copy.

    Args:
        record: The ended job's record, which has its values.
        tensors: What its result file holds.
        plot: The numbers behind its plot, if it has one.

    Examples:
        >>> result = client.grad(model, data, loss="mse")
        >>> result.loss, result.grad["fc.weight"]
    """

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
        if name not in returned and name in self._left_on_service():
            raise AttributeError(
                f"This result's {name!r} stays on the service, where later jobs read it. To have it here, call "
                "client.job(result.id).result(download=True), or client.job(result.id).save(path)."
            )
        if name not in returned:
            raise AttributeError(f"This result has no {name!r}. It has: {', '.join(returned)}.")
        return returned[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._returned()]

    def __repr__(self) -> str:
        shown = {
            name: value
            for name, value in self.values.items()
            if isinstance(value, float | bool) or name == "eigenvalues"
        }
        numbers = [f"{name}={summary.brief(value)}" for name, value in shown.items() if name not in summary.UNSHOWN]
        arrays = [name for name in self.tensors if name not in shown]
        arrays += [f"{name} (on the service)" for name in self._left_on_service() if name not in shown]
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

    def plot(self, path: str | PathLike[str] | None = None, *, tokenizer: Tokenizer | None = None) -> Plot:
        """The job's plot, which shows itself in a notebook.

        Args:
            path: Where to save it too, as SVG, PNG or PDF.
            tokenizer: To show the tokens of `per="token"` as text. Without it they are numbers.

        Examples:
            >>> result.plot("flow.svg")
        """
        if (data := read_plot(self._plot)) is None:
            why = "It is from a newer gradserve: upgrade." if self.record.has_plot else WHICH_HAVE_PLOTS
            raise RequestError(f"This {self.record.kind} result has no plot. {why}", code="not_found")
        plot = Plot(data if tokenizer is None else with_words(data, tokenizer))
        if path is not None:
            plot.save(path)
        return plot

    def apply(self, model: "nn.Module", loss: object = None, *, accumulate: bool = False) -> None:
        """Write the gradient into the model's `.grad`, and the buffers into its buffers, each on its own device.

        Args:
            model: The module that the job was given.
            loss: The loss, or the objective, if it has parameters of its own.
            accumulate: Add to the `.grad` that is there, as `backward` does. By default it is replaced.

        Examples:
            >>> client.grad(model, batch, loss="mse").apply(model)
            >>> optimizer.step()
        """
        from gradserve._results.apply import apply

        apply(self.tensors, model, self.values.get("loss_parameters", ()), loss, accumulate=accumulate)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole answer to a safetensors file, from which `gradserve.load` gives it back.

        Args:
            path: The file, which appears only once it is whole.

        Examples:
            >>> client.trace(model, data, loss="mse").save("trace.safetensors")
        """
        from gradserve_common.wire import tensors

        if self._left_on_service():
            raise RequestError("This result stays on the service. Save it with client.job(result.id).save(path).")
        with whole_or_absent(Path(path)) as file:
            tensors.write(self.tensors, file, self._plot, record=as_saved(self.record))

    def _id_as_input(self) -> str:
        return self.id

    def _left_on_service(self) -> list[str]:
        if "record" not in vars(self) or self.tensors:  # it has no attributes yet while it is unpickled
            return []
        return list(dict.fromkeys(name.partition("/")[0] for name in self.record.tensors))

    def _returned(self) -> dict[str, Any]:
        return {**vars(self).get("values", {}), **vars(self).get("tensors", {})}
