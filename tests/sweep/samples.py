"""Torch's own samples, each as a function of the tensors that it can be differentiated by."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_unflatten

MOST_ENTRIES = 20_000

# Their derivative is, by torch's definition, not that of their value.
LEFT_OUT = {
    "normal": "a draw is a constant, as after detach",
    "normal.number_mean": "a draw is a constant, as after detach",
    "to_sparse": "which entries are stored is a constant",
}
# Not moved to degenerate points, where they have features finer than any step of the differences.
_TOO_FINE = {"corrcoef", "masked.normalize"}


@dataclass(frozen=True)
class Sample:
    label: str
    function: Callable[..., object]
    point: list[Tensor]
    is_moved: bool = False


def subjects() -> dict[str, Callable[[], Iterator[Sample]]]:
    """By name, those that torch differentiates in float64 on the CPU."""
    operators = [op for op in op_db if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")]
    return {
        **{op.full_name: partial(_of_operator, op) for op in operators if op.full_name not in LEFT_OUT},
        **{module.name: partial(_of_module, module) for module in module_db},
    }


def chosen(name: str, samples: Iterator[Sample], most: int, seed: int) -> list[Sample]:
    """Some of them. The first is also moved to where rules tend to fail: zeros, ties and singular matrices."""
    usable = [sample for sample in samples if 0 < sum(map(Tensor.numel, sample.point)) <= MOST_ENTRIES]
    picked = random.Random(seed).sample(usable, min(most, len(usable)))
    several = [sample for sample in picked if sample.point[0].numel() > 1 and name not in _TOO_FINE]
    return picked + [_moved(sample, where) for sample in several[:2] for where in _DEGENERATE]


_DEGENERATE = {
    "at 0": torch.zeros_like,
    "at 1": torch.ones_like,
    "beside 0": lambda x: 1e-7 * x,
    "with a 0": lambda x: x.flatten().index_fill(0, torch.tensor(0), 0).view(x.shape),
}


def _moved(sample: Sample, where: str) -> Sample:
    first, *others = sample.point
    return replace(sample, label=f"{sample.label} {where}", point=[_DEGENERATE[where](first), *others], is_moved=True)


def _of_operator(op) -> Iterator[Sample]:
    for index, given in enumerate(op.sample_inputs("cpu", torch.float64, requires_grad=True)):

        def call(args, kwargs, given=given):
            # The wrapper keeps a matrix symmetric, for one, where the operator reads only half of it.
            return given.output_process_fn_grad(op.gradcheck_wrapper(op.op, *args, **kwargs))

        yield _sample(f"sample {index}", call, (given.input, *given.args), given.kwargs)


def _of_module(info) -> Iterator[Sample]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=True, training=training)
        for index, given in enumerate(inputs):
            if given.forward_input is None:
                continue
            built = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
            module, args, kwargs = built.double().train(training), given.forward_input.args, given.forward_input.kwargs
            if info.is_lazy:
                module(*args, **kwargs)

            def call(args, kwargs, weights, module=module):
                buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
                return torch.func.functional_call(module, (weights, buffers), tuple(args), kwargs)

            label = f"sample {index} in {'train' if training else 'eval'} mode"
            yield _sample(label, call, args, kwargs, dict(module.named_parameters()))


def _sample(label: str, call: Callable[..., object], *arguments: object) -> Sample:
    leaves, nesting = tree_flatten(arguments)
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]
    varied = [at for at in tensors if leaves[at].requires_grad and leaves[at].dtype == torch.float64]

    def function(*point: Tensor) -> object:
        given = list(leaves)
        for at in tensors:  # copies, since an operator may write to its arguments
            given[at] = (point[varied.index(at)] if at in varied else leaves[at].detach()).clone()
        torch.default_generator.manual_seed(0)
        return call(*tree_unflatten(given, nesting))

    return Sample(label, function, [leaves[at].detach().contiguous() for at in varied])
