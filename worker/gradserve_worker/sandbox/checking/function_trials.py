"""Tries one call of a custom `autograd.Function` on its own, so that no other fault bears on the verdict."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from gradserve_worker.sandbox.checking.differences import Noise, Verdict, judge, products
from gradserve_worker.sandbox.checking.subject import Subject, floats_in
from gradserve_worker.sandbox.checking.tracing import Call
from gradserve_worker.sandbox.diagnosis.retracing import is_faulty

TOLERANCE = 1e-4  # a backward may hold a rounded constant, or an iterative solver
Point = dict[int, Tensor]  # by position among the arguments


class Trial:
    """Parameters among the arguments are moved in place, and put back at the end of its `with`."""

    def __init__(self, call: Call, subject: Subject) -> None:
        self.call, self._subject = call, subject
        tensors = {at: argument for at, argument in enumerate(call.arguments) if isinstance(argument, Tensor)}
        self.needed = [at for at, tensor in tensors.items() if tensor.requires_grad]
        self._parameters = {
            at: tensor
            for at, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter)
            and tensor.requires_grad
            and sum(tensor is other for other in call.arguments) == 1
        }
        self._sent = {at: tensor.detach().clone() for at, tensor in tensors.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._move_parameters({})

    def first(self, at: int, attempt: int) -> Verdict:
        noise = Noise(self._subject.seed + attempt)
        point = self._start(noise, [at])
        inputs, outputs = self._apply(point)
        cotangents, direction = [noise.like(output) for output in outputs], noise.direction(point[at])
        value, size = _paired(outputs, cotangents)
        (gradient,) = _pull_back(outputs, inputs, cotangents)

        def value_at(step: float) -> float:
            return _paired(self._apply({at: point[at] + step * direction})[1], cotangents)[0]

        return judge(value_at, value, [products(gradient, direction)], TOLERANCE, size)

    def second(self, attempt: int) -> Verdict:
        """The backward, as a function of the inputs and of the incoming gradients."""
        noise = Noise(self._subject.seed + attempt)
        point = self._start(noise, self.needed)
        inputs, outputs = self._apply(point)
        cotangents = [noise.like(output).requires_grad_() for output in outputs]
        weights = [noise.direction(tensor) for tensor in point.values()]
        values = [tensor.detach() for tensor in (*point.values(), *cotangents)]
        directions = [noise.direction(value) for value in values]

        gradients = _pull_back(outputs, inputs, cotangents, create_graph=True)
        total = torch.stack([products(w, gradient).sum() for w, gradient in zip(weights, gradients, strict=True)]).sum()
        variables = [*inputs, *cotangents]
        for variable in variables:
            variable.grad = None
        if total.requires_grad:  # autograd.grad would not meet the error of once_differentiable
            total.backward()
        terms = [
            products(variable.grad, d)
            for variable, d in zip(variables, directions, strict=True)
            if variable.grad is not None
        ]

        def backward_at(step: float) -> tuple[float, float]:
            moved = [value + step * direction for value, direction in zip(values, directions, strict=True)]
            inputs, outputs = self._apply(dict(zip(point, moved, strict=False)))
            return _paired(_pull_back(outputs, inputs, moved[len(point) :]), weights)

        value, size = backward_at(0.0)
        return judge(lambda step: backward_at(step)[0], value, terms, TOLERANCE, size)

    def shortcuts(self, at: int) -> tuple[bool, bool]:
        """Whether forward hands this input on as it is, and whether backward does so with the gradient."""
        inputs, outputs = self._apply({at: self._sent[at]})
        if [output.shape for output in outputs] != [self._sent[at].shape]:
            return False, False
        cotangent = Noise(0).like(outputs[0])
        return outputs[0].equal(self._sent[at]), _pull_back(outputs, inputs, [cotangent])[0].equal(cotangent)

    def _start(self, noise: Noise, moved: list[int]) -> Point:
        near = {at: noise.near(self._sent[at]) for at in moved}
        return {at: self._sent[at] for at in moved} if any(map(is_faulty, self._apply(near)[1])) else near

    def _apply(self, point: Point) -> tuple[list[Tensor], list[Tensor]]:
        """The point's tensors as leaves, and the outputs. It gets copies, which it may change in place."""
        self._subject.reseed()
        self._move_parameters(point)
        leaves = {at: self._parameters.get(at, tensor.detach().requires_grad_()) for at, tensor in point.items()}
        given = [leaves.get(at, argument) for at, argument in enumerate(self.call.arguments)]
        copies = (
            argument.clone() if at in self._sent and at not in self._parameters else argument
            for at, argument in enumerate(given)
        )
        return list(leaves.values()), [
            output for output in floats_in(self.call.function.apply(*copies)) if output.requires_grad
        ]

    def _move_parameters(self, point: Point) -> None:
        for at, parameter in self._parameters.items():
            parameter.data.copy_(point.get(at, self._sent[at]))


def _pull_back(
    outputs: list[Tensor], by: list[Tensor], cotangents: Sequence[Tensor], *, create_graph: bool = False
) -> list[Tensor]:
    if not outputs:
        return [torch.zeros_like(variable) for variable in by]
    found = torch.autograd.grad(outputs, by, cotangents, create_graph=create_graph, allow_unused=True)
    return [
        torch.zeros_like(like) if gradient is None else gradient.to_dense()
        for gradient, like in zip(found, by, strict=True)
    ]


def _paired(tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[float, float]:
    """Their inner product, and the size of its terms."""
    terms = [
        products(w.detach(), tensor.detach()).nan_to_num(torch.nan, 0, 0)
        for w, tensor in zip(weights, tensors, strict=True)
    ]
    return sum(float(term.sum()) for term in terms), sum(float(term.norm()) for term in terms)
