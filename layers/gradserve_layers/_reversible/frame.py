"""One applied step: what it takes to run it again, and for a moment the tensors that autograd saved in it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from gradserve_layers._errors import InputError, InversionError
from gradserve_layers._replay import RandomState
from gradserve_layers._reversible.copies import Copier
from gradserve_layers._reversible.draws import Draws, LazyDraws
from gradserve_layers._reversible.fingerprints import Fingerprints, Role, is_readable
from gradserve_layers._reversible.settings import CachedWeights
from gradserve_layers._reversible.snapshot import Snapshot, version
from gradserve_layers._reversible.steps import Applied, State, Step, WholeBlock
from gradserve_layers._torch_internals import base_of, nodes_recorded, number_of

UNSEEN_STATE = (
    "A replay restores the attributes, buffers and arguments of a block, and the default generators. Whatever else it "
    "reads, such as a global, a closure or a hook, must stay unchanged until backward."
)


class Frame:
    def __init__(self, step: Step, state: State, fingerprints: Fingerprints, cached: CachedWeights) -> None:
        self.step = step
        self.saved: list[tuple[Tensor, int]] | None = []
        self.roles: list[Role] = []
        self.prints: list[Tensor] = []
        """The fingerprints of the step's latest run, one for each of `roles`."""
        self.true_inputs: dict[int, Tensor] = {}
        self._fingerprints, self._cached, self._cache_mark = fingerprints, cached, cached.mark()
        self._inputs = [(value.shape, value.dtype, value.requires_grad) for value in state.values]
        self._nesting, self._device = state.nesting, state.values[0].device
        self._snapshot = None if step.module is None else Snapshot(step.module)
        self.is_stock = self._snapshot is None or self._snapshot.is_stock
        """torch's own layers read nothing that is not replayed. They can only drift, which a sample shows."""
        call = step.call
        self._arguments = Copier(clones_tensors=False)((call.args, call.kwargs)) if call.args or call.kwargs else None
        self._random: RandomState | None = None
        self._draws = Draws(step.module, self._device) if isinstance(step, WholeBlock) else None
        lazy_layers = self._snapshot and self._snapshot.lazy_layers
        self._lazy_draws = LazyDraws(lazy_layers, self._device) if lazy_layers else None
        self._signature, self._last_node = 0, -1
        self._sampled: list[tuple[int, Role]] = []

    def apply(self, state: State) -> Applied:
        """The first run."""
        if self._snapshot is None:
            return self.step.apply(state)
        host = not self.is_stock
        random = RandomState(self._device, host=host)
        with (
            nullcontext() if self._draws is None else self._draws.noted(),
            nullcontext() if self._lazy_draws is None else self._lazy_draws.noted(),
        ):
            self.step.call.listener = self._note_result
            try:
                applied = self.step.apply(state)
            finally:
                self.step.call.listener = None
        if random.same_as(RandomState(self._device, host=host)):
            self._draws = self._lazy_draws = None
        else:
            self._random = random
        self._snapshot.complete(for_inverse=isinstance(self.step, WholeBlock))
        return applied

    def close(self) -> None:
        """Forget the activations of the first run, all but their fingerprints."""
        self.roles = [Role.RESULT] * len(self.prints) + [role for _, role in self._sampled]
        self._sample_activations()
        self._signature, self.saved = self._saved_signature(), None

    def save_first(self, tensor: Tensor) -> int:
        """`save`, and choose the activations to sample."""
        index, node = self.save(tensor), nodes_recorded()
        # An operation saves its input first. Statistics and workspaces follow, which may be noise or hold anything.
        is_input, self._last_node = node != self._last_node, node
        is_statistic = tensor.output_nr > 0 and tensor.grad_fn is not None and number_of(tensor.grad_fn) == node - 1
        if (tensor.requires_grad or is_input) and not is_statistic and is_activation(tensor):
            self._sampled.append((index, Role.ACTIVATION if tensor.requires_grad else Role.CONSTANT))
        return index

    def save(self, tensor: Tensor) -> int:
        assert self.saved is not None
        # With its history, a tensor would close a cycle through the graph that Python cannot collect.
        self.saved.append((tensor if tensor.is_leaf else tensor.detach(), version(tensor)))
        return len(self.saved) - 1

    def load(self, index: int) -> Tensor:
        assert self.saved is not None
        tensor, then = self.saved[index]
        if version(tensor) != then:  # autograd leaves this check to whoever packs its tensors
            raise InputError(
                f"An inplace operation in {self.step.where} overwrote a tensor of shape {tuple(tensor.shape)} "
                "that its gradient needs.",
                "Use the out-of-place form of that operation.",
                layer=self.step.call.layer,
                block=self.step.block,
            )
        return tensor

    def undo(self, state: State) -> State:
        """The step's input from its output. Its activations are then in `saved`."""
        step = self.step
        if self._snapshot is not None and (name := self._snapshot.changed()):
            raise changed_since_forward(f"`{name}` in {step.where}", step)
        self.saved = []
        values, counts, _ = step.undo(state, self)
        self._check_operations()
        pairs = zip(values, self._inputs, strict=True)
        values = tuple([value if value.dtype == dtype else value.to(dtype) for value, (_, dtype, _) in pairs])
        return State(values, counts, self._nesting)

    def redo(self, state: State) -> State:
        """The step's output from its input, with new fingerprints."""
        self.saved = []
        try:
            with self.recording():
                after, _ = self.step.apply(self.as_inputs(state.values, state.counts))
            self._check_operations()
        finally:
            self.saved = None
        return State(tuple(value.detach() for value in after.values), after.counts, after.nesting)

    def as_input(self, x: Tensor, index: int) -> Tensor:
        shape, dtype, requires_grad = self._inputs[index]
        if x.shape != shape and isinstance(self.step, WholeBlock):
            raise self.step.wrong_inverse(math.inf)
        x = self.true_inputs.get(index, x)
        return (x if x.dtype == dtype else x.to(dtype)).detach().requires_grad_(requires_grad)

    def as_inputs(self, values: tuple[Tensor, ...], counts: tuple[Tensor, ...] = ()) -> State:
        if len(values) != len(self._inputs) and isinstance(self.step, WholeBlock):
            raise self.step.wrong_inverse(math.inf)
        return State(tuple(self.as_input(value, index) for index, value in enumerate(values)), counts, self._nesting)

    @contextmanager
    def inverting(self) -> Iterator[None]:
        with (
            self._as_it_was(for_inverse=True),
            nullcontext() if self._draws is None else self._draws.replayed_in_reverse(),
        ):
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._as_it_was(for_inverse=False), torch.enable_grad(), saved_tensors_hooks(self.save, self.load):
            self.prints, self.step.call.listener = [], self._note_result
            try:
                yield
            finally:
                self.step.call.listener = None

    def _as_it_was(self, for_inverse: bool) -> AbstractContextManager[object]:
        with ExitStack() as stack:
            if self._arguments is not None:
                call = self.step.call
                stack.callback(vars(call).update, args=call.args, kwargs=call.kwargs)
                call.args, call.kwargs = Copier(clones_tensors=False)(self._arguments)
            if self._snapshot is not None and not self._snapshot.is_current():
                stack.enter_context(self._snapshot.restored(for_inverse))
            if self._cached.matters(self._cache_mark):
                stack.enter_context(self._cached.replayed(self._cache_mark))
            if self._random is not None:
                stack.enter_context(self._random.replayed())
            if self._lazy_draws is not None:
                stack.enter_context(self._lazy_draws.skipped())
            return stack.pop_all()

    def _check_operations(self) -> None:
        if self._saved_signature() == self._signature:
            self._sample_activations()
            if len(self.prints) == len(self.roles):
                return
        raise InversionError(
            f"When it was run again for the backward pass, {self.step.where} did other operations than the first time.",
            "Its control flow and shapes must not depend on rounding. " + UNSEEN_STATE,
            layer=self.step.call.layer,
            block=self.step.block,
            error=math.inf,
            tol=self.step.call.tol,
        )

    def _note_result(self, result: Tensor) -> None:
        if is_readable(result):
            fingerprints = self._fingerprints
            self.prints.append(fingerprints.sample(result) if self.is_stock else fingerprints.project(result))

    def _sample_activations(self) -> None:
        assert self.saved is not None
        self.prints += [self._fingerprints.sample(self.saved[index][0]) for index, _ in self._sampled]

    def _saved_signature(self) -> int:
        return hash(tuple([(tensor.shape, tensor.dtype) for tensor, _ in self.saved or ()]))


def is_activation(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return tensor.element_size() > 1 and is_readable(tensor) and not isinstance(base_of(tensor), nn.Parameter)


def changed_since_forward(what: str, step: Step) -> InputError:
    return InputError(
        f"{what} was changed by an inplace operation after the forward pass, so the activations cannot be rebuilt.",
        "Call backward before the optimizer's step, or change a copy.",
        layer=step.call.layer,
        block=step.block,
    )
