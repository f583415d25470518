"""What every curvature matrix shares: it is a weighted sum over batches, known by its products."""

import copy
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from gradserve_curvature._errors import DataError, ModelError
from gradserve_curvature._estimators.precision import Widenable
from gradserve_curvature._linear.damping import damped, plus_damping
from gradserve_curvature._linear.product import LinearMap, Product
from gradserve_curvature._linear.rounding import RoundingWatch
from gradserve_curvature._loss.data_loss import DataLoss, Derivative, Progress
from gradserve_curvature._loss.own import LossFunction
from gradserve_curvature._matrices.kept import KeepingSweep, KeptGraphs
from gradserve_curvature._matrices.scipy_form import as_linear_operator
from gradserve_curvature._matrices.snapshot import weights_of
from gradserve_curvature._rules import Crossings, Tuning
from gradserve_curvature._sweep.function_audit import FunctionAudit
from gradserve_curvature._sweep.pieces import ProvenCuts, sweep
from gradserve_curvature._sweep.resuming import Bookmark
from gradserve_curvature._sweep.step import Around, Step
from gradserve_curvature._sweep.widening import Widening
from gradserve_curvature._tensors.dtypes import dtype_name, is_narrower
from gradserve_curvature._tensors.finite import have_a_finite_sum
from gradserve_curvature._tensors.flat import flat_dtype
from gradserve_curvature._tensors.journal import Journal
from gradserve_curvature._tensors.parameters import split_flat, split_vector
from gradserve_curvature._tensors.trees import Tree


class Precision(NamedTuple):
    """Which form of a matrix this is."""

    dtype: str | None  # of its copies of the weights, if it has any
    keeps_graphs: bool


class Curvature(Widenable):
    """M + damping·I, as one fixed matrix: in every product each batch has the same dropout masks and buffers.

    It is the matrix at the model's present weights and mode, so it follows a model that goes on training.

    Args:
        model: The model, or a ready `DataLoss` in place of `model`, `data` and `loss`.
        data: One batch, or an iterable of batches. A batch is a tensor, a mapping or `(input, target)`.
        loss: A name such as "cross_entropy", one of torch's losses, or your own `loss(output, target)`.
        damping: What is added to the diagonal.
        memory_budget: How many bytes of graphs to keep between products, which then skip the forward pass and the first
            backward pass. By default a share of the device's free memory. Give 0 for a single product.
        tuned: Use faster second-order rules for the layers that have them. They change only the rounding.
        **options: Any of `DataLoss`, such as `params`, `wrt` and `pieces`. `loss_params` is False unless given here. A
            `dtype` also holds the estimators to that precision, where by default they take one that can meet their
            `tol`.

    Examples:
        >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
        >>> isinstance(matrix, Curvature), (matrix @ torch.ones(5, matrix.size)).shape
        (True, torch.Size([5, 8]))
    """

    title: ClassVar[str] = "The matrix-vector product"  # for messages

    def __init__(
        self,
        model: nn.Module | DataLoss,
        data: Tree = None,
        loss: str | LossFunction | None = None,
        *,
        damping: float = 0.0,
        memory_budget: int | None = None,
        tuned: bool = True,
        **options: Any,
    ) -> None:
        if memory_budget is not None and not (isinstance(memory_budget, int | float) and memory_budget >= 0):
            raise ModelError(f"memory_budget is {memory_budget!r}.", "Give a number of bytes, 0 or more, or None.")
        self.of = self._adapted(as_data_loss(model, data, loss, options))
        self._proven: ProvenCuts = {}
        self.damping, self.tuned, self._memory_budget = damping, tuned, memory_budget
        self.audit = FunctionAudit()
        self.crossings = Crossings()
        self.products = 0
        """How many vectors have been multiplied."""
        self.loss: float | None = None
        self.loss_weight: float | None = None
        self.metrics: Mapping[str, float] = {}
        """An objective's, over this process's batches."""
        self.on_batch: Callable[[int], None] | None = None
        """Told how many batches of this pass are done, after each whose forward pass had to be run."""
        self.multiply_together: Callable[[Curvature, Tensor], Tensor] | None = None
        """While other processes have more of its batches: gives a form's product over them all."""
        self._own_loss: tuple[float | None, float | None] = None, None  # and its weight, over this process's batches
        keeps = memory_budget != 0 and self.of.wrt == "params" and self.of.pieces.count == 1
        self._kept = KeptGraphs(self.of, memory_budget, self.device) if keeps else None
        self._has_read_data = False
        self.asked_dtype = self.of.arguments["dtype"]
        self._rounding = RoundingWatch()
        self._widening: Widening | None = None  # if this is the wider form of the matrix `_narrow`
        self._narrow: weakref.ref[Curvature] | None = None
        self._wide: Self | None = None

    @abstractmethod
    def linearise(self, step: Step) -> LinearMap:
        """The matrix of `step.loss`, before `step.scale`. Whatever the function refers to is kept with it."""

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The chosen parameters, in the order of a flat vector."""
        return self.of.parameters

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    @property
    def dtype(self) -> torch.dtype:
        """Of flat vectors: at least float32."""
        return flat_dtype(self.parameters.values())

    @property
    def device(self) -> torch.device:
        """Of flat vectors."""
        return next((parameter.device for parameter in self.parameters.values()), self.of.device or torch.device("cpu"))

    @property
    def kept_bytes(self) -> int:
        """What is held against `memory_budget`: graphs, and one copy of the weights to notice a change by."""
        return 0 if self._kept is None else self._kept.bytes

    @property
    def kept_batches(self) -> int:
        return 0 if self._kept is None else len(self._kept.batches)

    @property
    def own_weight(self) -> float | None:
        """What this process's batches weigh in the mean, or None for a loss that adds up."""
        return self._own_loss[1]

    @property
    def can_read_again(self) -> bool:
        return not (isinstance(self.of.batches, Iterator) and self._has_read_data)

    def widened(self, dtype: torch.dtype = torch.float32, *, always: bool = False, keeps_graphs: bool = True) -> Self:
        """The same matrix, computed in at least `dtype` on copies of the weights. The model is not changed.

        It is this one if no weight is narrower, unless `always`, which is for a forward pass that casts.
        """
        dtype = torch.promote_types(dtype, self.dtype.to_real())
        if self._wide is not None and self._wide.dtype.to_real() == dtype:
            self._wide.damping, self._wide.on_batch = self.damping, self.on_batch
            self._wide.multiply_together = self.multiply_together
            return self._wide
        if not always and not any(
            is_narrower(weight.dtype, dtype) for weight in (*weights_of(self.of), *self.parameters.values())
        ):
            return self
        self.release()  # the two share one budget
        wide = copy.copy(self)
        chosen = self._present() if self._widening is None else self._widening.chosen
        wide._widening, wide._narrow = Widening(dtype, self.device, chosen), weakref.ref(self)
        wide._rounding, wide._proven = RoundingWatch(wide._widening), {}
        with wide._widening.weights(self.of.modules):
            copies = {name: wide._widening.copy_of(parameter) for name, parameter in chosen.items()}
        wide.of = self.of.variant(parameters=copies, dtype=dtype, autocast=None)
        keeps = keeps_graphs and self._kept is not None
        wide._kept = KeptGraphs(wide.of, self._memory_budget, self.device) if keeps else None
        self._wide = wide if keeps else None
        return wide

    @property
    def precision(self) -> Precision:
        return Precision(None if self._widening is None else dtype_name(self.dtype.to_real()), self._kept is not None)

    def in_precision(self, precision: Precision) -> Self:
        """The form that has it."""
        if precision.dtype is None:
            return self
        return self.widened(getattr(torch, precision.dtype), always=True, keeps_graphs=precision.keeps_graphs)

    def for_its_diagonal(self) -> AbstractContextManager[None]:
        """Within it, products may be those of another symmetric matrix that has the same block for each parameter."""
        return self.crossings.left_out()

    def refusing_rounding(self, eps: float) -> AbstractContextManager[None]:
        """Within it, a product that met a narrower dtype than the vectors' raises `TooCoarse`, if that can be mended,
        and otherwise `ModelError`, if it rounds by more than `eps`."""
        return self._rounding.refusing(eps)

    @contextmanager
    def in_own_precision(self) -> Iterator[None]:
        """Surrounds any other pass over `of`, which a widened matrix has in terms of its copies of the weights."""
        with self._own_weights(), self._widening or nullcontext():
            yield

    def flatten(self, vector: Tree) -> Tensor:
        """A mapping, a list in order or a flat tensor, with shape (size,), or (k, size) for a stack of k."""
        self._require_only_parameters()
        return self._joined(*split_vector(vector, self.parameters, self.dtype))

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """The last axis, cut up by parameter name."""
        parts = zip(self.parameters.items(), split_flat(flat, self.parameters, any_axes=True), strict=True)
        return {name: part if parameter.is_complex() else part.real for (name, parameter), part in parts}

    def apply(self, rows: Tensor) -> Tensor:
        """The product with each row, from (k, size) to (k, size)."""
        self._require_only_parameters()
        if self.multiply_together is None:
            product = self.apply_alone(rows)
        else:
            product = self.multiply_together(self, rows)
            self._tell_narrow(0)
        self._rounding.check(product.dtype.to_real(), can_start_again=self.can_read_again)
        return product

    def apply_alone(self, rows: Tensor) -> Tensor:
        """Over this process's batches."""
        with self._own_weights():
            kept = self._from_kept(rows, joined=True)
            return self.flatten(self._from_data(rows, None, None).params) if kept is None else kept[0]

    def __matmul__(self, vector: Tree) -> Tree:
        """The product, in the vector's own form: a mapping, a list in order or a flat tensor.

        Several vectors are stacked on a new first axis. With `wrt="input"` the vector is shaped like the input.
        """
        if self.of.wrt == "input":
            return self.product(input_vector=vector).input
        if self.of.wrt == "both":
            raise ModelError("With wrt='both' a vector has two parts.", "Call product(vector, input_vector).")
        if isinstance(vector, Tensor):
            return self.apply(vector)
        parts = self.product(vector).params
        return parts if isinstance(vector, Mapping) else list(parts.values())

    def product(
        self,
        vector: Tree = None,
        input_vector: Tree = None,
        progress: Progress | None = None,
        *,
        journal: Journal | None = None,
    ) -> Derivative:
        """The product and the loss, from one pass over the data. With `wrt="both"`, a part left out is zeros.

        Args:
            vector: A mapping by name, a list in order or a flat tensor. Several are stacked on a new first axis.
            input_vector: Shaped like the batches' inputs, joined on axis 0.
            progress: Is told after each batch how many are done.
            journal: Where a job saves the work, and finds it again.

        Examples:
            >>> matrix = Hessian(nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2)), "mse", damping=0.1)
            >>> list(matrix.product(torch.ones(8)).params)
            ['weight', 'bias']
        """
        given = {name for name, part in (("params", vector), ("input", input_vector)) if part is not None}
        if not given or (self.of.wrt != "both" and given != {self.of.wrt}):
            raise DataError(
                f"The vectors given do not fit wrt={self.of.wrt!r}.",
                "Give vector for the parameters, input_vector for the input, and either or both with wrt='both'.",
            )
        with self._own_weights():
            kept = self._from_kept(vector) if progress is None else None
            if kept is None:
                return self._from_data(vector, input_vector, progress, journal)
        parts = zip(self.parameters.items(), kept, strict=True)
        params = {name: part.to(parameter).contiguous() for (name, parameter), part in parts}
        return Derivative(self.loss or 0.0, self.loss_weight, params, metrics=self.metrics)

    def release(self) -> None:
        """Free the kept graphs now. The next product builds them again."""
        self._wide = None
        if self._kept is not None:
            self._kept.release()

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator` on real flat vectors, in which a complex entry is two.

        Its products are computed in float32 at least, unless the matrix was given a `dtype`.
        """
        self._require_only_parameters()
        return as_linear_operator(self)

    def _own_weights(self) -> AbstractContextManager[None]:
        return nullcontext() if self._widening is None else self._with_copies(self._widening)

    @contextmanager
    def _with_copies(self, widening: Widening) -> Iterator[None]:
        before = self.products
        with widening.weights(self.of.modules):
            yield
        self._tell_narrow(self.products - before)

    def _tell_narrow(self, products: int) -> None:
        if self._narrow is not None and (narrow := self._narrow()) is not None:
            narrow.products += products
            narrow.metrics, narrow._own_loss = self.metrics, self._own_loss
            narrow.loss, narrow.loss_weight, narrow._has_read_data = self.loss, self.loss_weight, self._has_read_data

    def _present(self) -> dict[str, Tensor]:
        """load_state_dict(assign=True), for one, replaces the parameters."""
        present = dict(self.of.model.named_parameters())
        return {name: present.get(name, parameter) for name, parameter in self.parameters.items()}

    def _from_kept(self, vector: Tree, *, joined: bool = False) -> list[Tensor] | None:
        """The product from kept graphs alone, for each parameter or `joined` into one flat tensor.

        None if the data is needed, or if anything is amiss, which a pass over the data then explains.
        """
        if self._kept is None:
            return None
        with self._widening or nullcontext():  # as when the snapshot was taken, or it would see other tensors
            self._kept.release_if_stale()
        if not self._kept.is_self_contained:
            return None
        parts, stack = split_vector(vector, self.parameters)
        if stack == 0:
            return None
        products = self._kept.multiply(parts, stack, self._own_loss[1] or 1.0)
        if joined:
            parts, products = [vector.detach()], [self._joined(products, stack).to(self.dtype)]
        if self.damping:
            products = [plus_damping(*pair, self.damping) for pair in zip(products, parts, strict=True)]
        if not have_a_finite_sum(products):
            return None
        self.products += stack or 1
        self.loss, self.loss_weight = self._own_loss
        return products

    def _joined(self, parts: list[Tensor], stack: int | None) -> Tensor:
        axes, device = () if stack is None else (stack,), self.device
        pairs = zip(parts, self.parameters.values(), strict=True)
        return torch.cat([part.reshape(*axes, parameter.numel()).to(device) for part, parameter in pairs], -1)

    def _from_data(
        self, vector: Tree, input_vector: Tree, progress: Progress | None, journal: Journal | None = None
    ) -> Derivative:
        present = self._present()
        if any(present[name] is not parameter for name, parameter in self.parameters.items()):
            self.of = self.of.variant(parameters=present)
            self._kept = self._kept and KeptGraphs(self.of, self._memory_budget, self.device)
        of, kept = self.of, self._kept
        also = ("linear",) if self.crossings.are_left_out else ()  # only a rule can leave them out
        rules: Around | None = Tuning(also) if self.tuned else None
        if self._widening is not None:
            rules = self._widening.within(rules)
        self._wide = None
        linearise = self._rounding.watching(self.linearise, is_to_be_kept=kept is not None and not kept.batches)
        rule = Product(of, self.title, linearise, vector, input_vector)
        if kept is None or not kept.is_complete:
            self._claim_data()
        keeping = None if kept is None else KeepingSweep(of, rule, rules, kept, owner=self)

        def report(done: int) -> None:
            if self.on_batch is not None and (keeping is None or keeping.ran_last_batch):
                self.on_batch(done)
            if progress is not None:
                progress(done)

        passing = keeping or sweep(of, rule, rules, self._proven)
        if journal is not None and keeping is None and of.wrt == "params":
            passing.bookmark = Bookmark(journal, "product")
        with self._widening or nullcontext():
            result = passing.run(report)
        if rule.input_vector is not None:
            rule.input_vector.check_used_up()
        self.products += rule.stack or 1
        self.loss, self.loss_weight = self._own_loss = result.loss, result.loss_weight
        self.metrics = result.metrics
        return damped(result, rule, self.damping) if self.damping else result

    def _claim_data(self) -> None:
        if not self.can_read_again:
            raise DataError(
                "This product must read the data again, but it is an iterator, which has no batches left to give.",
                "Give a list or a DataLoader: a generator is spent after one pass.",
            )
        self._has_read_data = True

    def _require_only_parameters(self) -> None:
        if self.of.wrt != "params":
            raise ModelError(
                f"Flat vectors hold only parameters, but wrt is {self.of.wrt!r}.", "Use wrt='params', or call product."
            )

    def _adapted(self, of: DataLoss) -> DataLoss:
        """The loss in the form that `linearise` needs. Refuses one that has no such matrix."""
        return of


def as_data_loss(
    model: nn.Module | DataLoss, data: Tree, loss: str | LossFunction | None, options: dict[str, Any]
) -> DataLoss:
    """A matrix has a fixed size, so the loss's own parameters, which a result may lack, must be asked for."""
    if not isinstance(model, DataLoss):
        return DataLoss(model, data, loss, **{"loss_params": False, **options})
    options |= {name: value for name, value in (("data", data), ("loss", loss)) if value is not None}
    return model.replace(**{"loss_params": False, **options})
