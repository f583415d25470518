"""The jobs of one call of a remote module.

With z the variables (parameters and inputs) and c the output's cotangents, let S(z, c) = ⟨output(z), c⟩. The backward
pass is the gradient of S by z, and the backward of that is a product with the Hessian of S by (z, c).
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradserve._composite.remote.state import State, release_buffers
from gradserve._composite.series import Run, Series
from gradserve._request.arguments import make_request
from gradserve._request.request import JobRequest
from gradserve._results.apply import write_buffers
from gradserve._results.base import Result
from gradserve.errors import NotDifferentiable, RequestError
from gradserve_common.wire.calls.call import NO_COTANGENTS, MethodCall, ModelCall, Returned, pairing, read_state
from gradserve_common.wire.calls.objects import map_tensors, put_together
from gradserve_common.wire.modules.steps import IfSent
from gradserve_common.wire.trees import Unsendable

Cotangents = Mapping[int, Tensor]  # by the number of the output

DRIFT = 0.01  # of an output's typical entry, between the forward pass and its repetition


class RemoteCall:
    def __init__(
        self,
        run: Run,
        model: nn.Module,
        method: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        request_for: Callable[..., JobRequest],
    ) -> None:
        """With no `method`, the model itself is called."""
        self._model, self._inputs = model, dict[Tensor, Tensor]()  # each input, by the leaf that is sent for it
        self._title = type(model).__name__ if method is None else f"{type(model).__name__}.{method}"
        args, kwargs = map_tensors(self._leaf_for, (args, kwargs))
        sent = ModelCall(model, args, kwargs) if method is None else MethodCall(model, method, args, kwargs)
        held = [*self._inputs.values(), *model.parameters(), *model.buffers()]
        self._device = held[0].device if held else torch.device("cpu")
        if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in held):
            sent.widest.data = sent.widest.double()
        if torch.amp.is_autocast_available(self._device.type) and torch.is_autocast_enabled(self._device.type):
            sent.autocast = torch.get_autocast_dtype(self._device.type)
        self._state = State(model, method)
        sent.holders = IfSent(self._state.holders)
        sent.add_variables(leaf for leaf in self._inputs if leaf.requires_grad)
        request = request_for(model=sent)
        # Such as a tensor in a plain attribute, or a layer in a global: only packing finds them.
        known = set(sent.parameters())
        if unlisted := [
            tensor
            for tensor in request.model_tensors
            if tensor.requires_grad and tensor.is_leaf and tensor not in known
        ]:
            sent.add_variables(unlisted)
            request = request_for(model=sent)
        self._jobs = Series(run, request)
        variables = sent.variables()
        self._names, self.variables = (
            list(variables),
            [self._inputs.get(tensor, tensor) for tensor in variables.values()],
        )

    def forward(self) -> tuple[list[Tensor], list[bool]]:
        """The output's tensors, and whether each depends on a variable. The model's buffers move on."""
        result = self._jobs.run(make_request("forward", data={"input": {NO_COTANGENTS: torch.empty(0, device="cpu")}}))
        self._returned = returned = Returned.read(result.output)
        buffers = {
            name.removeprefix("model."): tensor for name, tensor in result.buffers.items() if name.startswith("model.")
        }
        release_buffers(self._model)
        write_buffers(self._model, buffers, self._device)
        for name, values in returned.changed_parameters.items():
            parameter = self._model.get_parameter(name)
            (parameter.data if name in returned.unseen_by_autograd else parameter.detach()).copy_(values)
        return [tensor.to(self._device, copy=True) for tensor in returned.tensors], returned.requires_grad

    def output(self, tensors: Sequence[Tensor]) -> Any:
        """The output; and the model's state moves on, with these same tensors."""
        self._state.apply(self._returned.changes, tensors, self._device)
        # The model may now hold this call's graph, which must not hold the model in turn.
        del self._model
        self._state.loosen()
        try:
            return put_together(tensors, self._returned.layout, self._device)
        except Unsendable as error:
            raise RequestError(str(error)) from None

    def gradient(self, cotangents: Cotangents) -> list[Tensor | None]:
        """By each variable; None for one that these outputs do not depend on."""
        result = self._differentiate("grad", cotangents)
        kept, changes = read_state(result.buffers.get("inputs.state"))
        self._state.apply(changes, [tensor.to(self._device, copy=True) for tensor in kept], self._device)
        parts = zip(self._names, self.variables, result.buffers["inputs.reached"].tolist(), strict=True)
        return [result.grad[name].to(variable, copy=True) if reached else None for name, variable, reached in parts]

    def hessian_product(self, cotangents: Cotangents, vector: Sequence[Tensor | None]) -> list[Tensor]:
        """The vector and the product have a part for each variable, then one for each cotangent."""
        point, count = [*self.variables, *cotangents.values()], len(self.variables)
        parts = [torch.zeros_like(at) if part is None else part for part, at in zip(vector, point, strict=True)]
        fields = {"vector": dict(zip(self._names, parts, strict=False))}
        if any(part is not None for part in vector[count:]):
            fields["input_vector"] = _flat(dict(zip(cotangents, parts[count:], strict=True)))
        result = self._differentiate("hvp", cotangents, wrt="both", **fields)
        products = [*(result.hvp[name] for name in self._names), *(result.input_hvp[str(at)] for at in cotangents)]
        return [part.reshape(at.shape).to(at, copy=True) for part, at in zip(products, point, strict=True)]

    def _leaf_for(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach()
        if tensor.requires_grad:
            leaf.requires_grad_()
        self._inputs[leaf] = tensor
        return leaf

    def _differentiate(self, kind: str, cotangents: Cotangents, **fields: Any) -> Result:
        data = {"input": _flat(cotangents)}
        result = self._jobs.run(make_request(kind, data=data, loss="model", reduction="sum", **fields))
        self._check_repeated(result, cotangents)
        return result

    def _check_repeated(self, result: Result, cotangents: Cotangents) -> None:
        """The job ran the forward pass again. If that gave another output, the derivative is of another function."""
        pairs = [
            (self._returned.tensors[number], tensor.detach().to_dense().cpu()) for number, tensor in cotangents.items()
        ]
        expected, slack = pairing(pairs).item(), 0.0
        for output, cotangent in pairs:
            bound = _norm(output.where(output.isfinite(), 0)) * _norm(cotangent)
            slack += bound * (DRIFT / max(output.numel(), 1) ** 0.5 + 16 * torch.finfo(output.dtype).eps)
        if abs(result.loss - expected) > slack:
            raise NotDifferentiable(
                f"The backward pass of a remote {self._title} ran its forward pass again, and got "
                f"another output: ⟨output, gradient⟩ is {result.loss:.6g}, and was {expected:.6g}.",
                hint="Draw random numbers from the global generators of torch, NumPy or random, and read no clock. "
                "On a GPU, a second derivative through attention's dropout needs sdpa_kernel(SDPBackend.MATH).",
            )


def _flat(cotangents: Cotangents) -> dict[str, Tensor]:
    return {str(number): tensor.detach().to_dense().flatten() for number, tensor in cotangents.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.complex128 if tensor.is_complex() else torch.float64))
