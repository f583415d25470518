"""What a rule provides, and the two Functions that put it into autograd's graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradserve_curvature._exact import unwatched_grad
from gradserve_curvature._tensors.sums import with_memory
from gradserve_curvature._torch_internals import function_of, is_one_of_many, will_run

Tensors = Sequence[Any]  # each a tensor, or None for one that is absent or zero
Wanted = Sequence[bool]


class Rule(ABC):
    """The first two derivatives of y = f(inputs), on plain numbers. Higher ones come from `formula`."""

    @abstractmethod
    def formula(self, *inputs: Any) -> Tensor:
        """f, in operations that torch differentiates to any order."""

    def constants(self, y: Tensor, inputs: Tensors) -> Tensors:
        """What every gradient at these inputs shares."""
        return ()

    def prepared(self, g: Tensor) -> Tensor:
        """g in the layout that suits the rule."""
        return g

    @abstractmethod
    def gradient(self, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        """Jᵀg, for each input that is wanted."""

    def product_constants(self, g: Tensor, inputs: Tensors, constants: Tensors) -> Tensors:
        """What every product with this g shares."""
        return ()

    @abstractmethod
    def product(self, tangents: Tensors, g: Tensor, inputs: Tensors, constants: Tensors, wanted: Wanted) -> Tensors:
        """The derivatives of ⟨tangents, Jᵀg⟩ that are wanted: by g, which is ẏ, and then by each input.

        `constants` are those of both kinds, in order. At least one tangent is given.
        """

    def attach(self, y: Tensor, *inputs: Tensor | None) -> Tensor:
        """Give a graph to y, which torch's own kernel computed without one."""
        result: Tensor = _Layer.apply(self, [y], *inputs)  # type: ignore[no-untyped-call]
        return result


class _Layer(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(ctx: Any, rule: Rule, value: list[Tensor], *inputs: Tensor | None) -> Tensor:
        y = value[0].detach()  # an output that is an input or a view could not be changed in place
        ctx.rule, ctx.count = rule, len(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *rule.constants(value[0], inputs))
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = _wanted(ctx)[2:]
        if g is None or not any(wanted):
            return (None,) * (2 + len(wanted))
        saved = ctx.saved_tensors
        if is_one_of_many(g):
            return None, None, *_plain_gradient(ctx.rule, g, saved[: ctx.count], wanted)
        g, inputs, constants = ctx.rule.prepared(with_memory(g)), saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():
            gradients = _Gradient.apply(ctx.rule, constants, wanted, g, *inputs)  # type: ignore[no-untyped-call]
            return None, None, *gradients
        return None, None, *_only(wanted, ctx.rule.gradient(g, inputs, constants, wanted))


class _Gradient(torch.autograd.Function):
    twice_differentiable = True

    @staticmethod
    def forward(
        ctx: Any, rule: Rule, constants: Tensors, wanted: Wanted, g: Tensor, *inputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ctx.rule = rule
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(g, *inputs, *constants, *rule.product_constants(g, inputs, constants))
        gradients = _only(wanted, rule.gradient(g, inputs, constants, wanted))
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = _wanted(ctx)[3:]
        tangents = [None if tangent is None else with_memory(tangent) for tangent in given]
        present = [tangent for tangent in tangents if tangent is not None]
        if not present or not any(wanted):
            return (None,) * (3 + len(wanted))
        g, *saved = ctx.saved_tensors
        inputs, constants = saved[: len(tangents)], saved[len(tangents) :]
        if torch.is_grad_enabled() or any(map(is_one_of_many, present)):
            return None, None, None, *_differentiable_product(ctx.rule, tangents, g, inputs, wanted)
        return None, None, None, *_only(wanted, ctx.rule.product(tangents, g, inputs, constants, wanted))


def is_rules_gradient(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and function_of(node) is _Gradient


def _plain_gradient(rule: Rule, g: Tensor, inputs: Tensors, wanted: Wanted) -> Tensors:
    """For vmap, which knows neither our Functions nor the kernels that they call."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        copies = _copies(inputs)
        return _partials([(rule.formula(*copies), g)], copies, wanted, create_graph)


def _differentiable_product(rule: Rule, tangents: Tensors, g: Tensor, inputs: Tensors, wanted: Wanted) -> Tensors:
    """For a third derivative, to which a rule's constants are not constant."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        g, *inputs = copies = _copies([g, *inputs])
        gradients = _partials([(rule.formula(*inputs), g)], inputs, [tangent is not None for tangent in tangents], True)
        return _partials(list(zip(gradients, _copies(tangents), strict=True)), copies, wanted, create_graph)


def _copies(tensors: Tensors) -> Tensors:
    """Copies make the derivatives partial ones, although g itself depends on the inputs.

    They are not channels-last, on which torch's second derivative of a convolution fails if an axis has length 1.
    """
    return [None if tensor is None else tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _partials(pairs: list[tuple[Any, Any]], variables: Tensors, wanted: Wanted, create_graph: bool) -> Tensors:
    pairs = [(output, cotangent) for output, cotangent in pairs if output is not None and output.requires_grad]
    if not pairs:
        return [None] * len(variables)
    outputs, cotangents = zip(*pairs, strict=True)
    by = [variable for variable, want in zip(variables, wanted, strict=True) if want]
    found = iter(unwatched_grad(outputs, by, cotangents, create_graph=create_graph, allow_unused=True))
    return [next(found) if want else None for want in wanted]


def _wanted(ctx: Any) -> list[bool]:
    """`needs_input_grad` holds for every pass, but J·v, or a product for some of the parameters, needs less."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [needs and will_run(next(nodes)) for needs in ctx.needs_input_grad]


def _only(wanted: Wanted, tensors: Tensors) -> Tensors:
    return [tensor if want else None for tensor, want in zip(tensors, wanted, strict=True)]
