"""The Jacobian of each sample's output with respect to the parameters."""

import torch
from torch import Tensor

from gradserve_curvature._data.sample_rows import sample_count
from gradserve_curvature._errors import ModelError, NotDifferentiableError, listed, warn
from gradserve_curvature._samples.dense import DenseGradients
from gradserve_curvature._samples.unit_seeds import unit_seeds
from gradserve_curvature._samples.uses import Graph
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.outputs import BatchOutput, DataOutput, Reach, float_outputs
from gradserve_curvature._sweep.step import Step
from gradserve_curvature._tensors.finite import check_finite
from gradserve_curvature._tensors.flat import flat_dtype
from gradserve_curvature._tensors.parameters import split_flat
from gradserve_curvature._tensors.trees import Tree, labelled, map_leaves, shaped_like


class ParameterJacobians:
    def __init__(self, of: DataOutput) -> None:
        if not of.parameters:
            raise ModelError("No parameter requires a gradient.", "Name some with params, or use wrt='input'.")
        self._parameters, self._gradients = of.parameters, DenseGradients(of.model, of.parameters)
        self._audit, self.reach = FunctionAudit(), Reach()

    def __call__(self, step: Step) -> BatchOutput:
        count = sample_count(step.batch)
        outputs = self._with_rows(float_outputs(step.output), count)
        self._audit.check_inner(step)
        live = [output for output in outputs.values() if output.requires_grad and output.numel()]
        graph = Graph(live)
        self.reach.note(self._parameters, [x if graph.reaches(x) else None for x in self._parameters.values()])
        if live:
            self._gradients.prepare(live, count, step.index)
        blocks: dict[str, Tree] = {path: self._of_output(output, count, step.index) for path, output in outputs.items()}
        return BatchOutput(None, map_leaves(lambda path, _: blocks[path], shaped_like(step.output, outputs)))

    def _of_output(self, output: Tensor, count: int, batch: int) -> dict[str, Tensor]:
        size, dtype = sum(map(torch.numel, self._parameters.values())), flat_dtype(self._parameters.values())
        flat = torch.zeros(count, output.numel() // max(1, count), size, dtype=dtype, device="cpu")
        for entry, seed in enumerate(unit_seeds(output, count) if output.requires_grad and output.numel() else ()):
            flat[:, entry] = self._gradients(seed).cpu()
        parts = split_flat(flat.view(*output.shape, size), self._parameters, any_axes=True)
        check_finite("The Jacobian", self._parameters, parts, batch)
        return {name: part.to(x.dtype) for (name, x), part in zip(self._parameters.items(), parts, strict=True)}

    def _with_rows(self, outputs: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        named = labelled("output", outputs) | self._parameters
        if complex_ones := [name for name, tensor in named.items() if tensor.is_complex()]:
            raise NotDifferentiableError(
                f"A Jacobian is of real numbers, but {listed(complex_ones)} is complex.",
                "Use jvp, or grad with loss='vjp', for its products.",
            )
        kept = {path: y for path, y in outputs.items() if y.ndim and len(y) % max(1, count) == 0}
        if not kept:
            shapes = ", ".join(f"{name} is {tuple(y.shape)}" for name, y in labelled("output", outputs).items())
            raise ModelError(
                f"No output has rows for each of the {count} samples: {shapes}.",
                "Put the samples on axis 0 of the input and the output, as batch_first=True does.",
            )
        if shared := labelled("output", {path: y for path, y in outputs.items() if path not in kept}):
            warn("left_out", f"Left {listed(shared)} out of the Jacobian: axis 0 is not that of the samples.")
        return kept
