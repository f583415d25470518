"""The fields that several kinds share."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.environment import NAME_PATTERN, is_sandboxes_own
from gradserve_common.protocol.files import BatchFile, Shards, Stored, Strict
from gradserve_common.protocol.models import Function, Model, ModuleModel, code_in
from gradserve_common.protocol.roles import Role


def name_or_function(value: object) -> str:
    return "<function>" if isinstance(value, dict | Function) else "<name>"


def name_or_list(value: object) -> str:
    return "<name>" if isinstance(value, str) else "<list>"


LossName = Literal["cross_entropy", "causal_lm", "nll", "mse", "l1", "bce_with_logits", "sum", "vjp", "model"]
Loss = Annotated[
    Annotated[LossName, Tag("<name>")] | Annotated[Function, Tag("<function>")], Discriminator(name_or_function)
]
Wrt = Literal["params", "input", "both"]
Pattern = Annotated[str, Field(min_length=1, max_length=500)]
Matrix = Literal["hessian", "ggn", "fisher", "empirical_fisher"]
Groups = Annotated[
    Annotated[Literal["layer"], Tag("<name>")]
    | Annotated[list[Pattern], Field(min_length=1), AtMost(10_000), Tag("<list>")],
    Discriminator(name_or_list),
]
Batch = Annotated[BatchFile, Role.BATCH]
Mebibytes = Annotated[int, Field(gt=0, lt=2**40)]
Tolerance = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
SampleCount = Annotated[int, Field(gt=0, lt=2**53)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
VariableName = Annotated[str, Field(pattern=NAME_PATTERN)]
VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=2**16)]

FEW_PATTERNS = AtMost(100_000, "Let a wildcard stand for several, as in 'blocks.*'")
FEW_PRODUCTS = AtMost(1_000_000)
MOST_DEVICES, MOST_SHARES = 64, 1000
DRAWN_SEEDS = 2**53  # every reader of JSON keeps these exact
LOSS_ARGS = {
    "cross_entropy": {"ignore_index", "weight", "label_smoothing", "class_axis"},
    "causal_lm": {"ignore_index", "weight", "label_smoothing"},
    "nll": {"ignore_index", "weight"},
    "bce_with_logits": {"weight", "pos_weight"},
}


class Limits(Strict):
    """Each may be lower than the worker's own limit, but not higher."""

    memory_mib: Mebibytes | None = Field(None, description="Of the machine's memory.")
    device_memory_mib: Mebibytes | None = Field(None, description="Of a GPU's memory.")
    scratch_mib: Mebibytes | None = Field(None, description="Of the files that the job writes.")
    run_s: Annotated[float, Field(gt=0)] | None = Field(None, description="Seconds, not counting the queue.")


class LossArgs(Strict):
    """The arguments of a named loss, as in torch."""

    ignore_index: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = Field(None, description="A label to skip.")
    weight: list[float] | None = Field(None, description="One for each class.")
    pos_weight: list[float] | None = Field(None, description="Of the positive samples, for each class.")
    label_smoothing: Annotated[float, Field(ge=0, le=1)] | None = Field(None, description="The uniform share.")
    class_axis: Annotated[int, Field(ge=-64, lt=64)] | None = Field(
        None, description="The output's axis of classes, such as -1. By default 1, as in torch."
    )


class Request(Strict):
    """The fields of every kind."""

    kind: str
    data: list[Batch] = Field(min_length=1, description="The batches.")
    dtype: Literal["float32", "float64", "bfloat16"] | None = Field(
        None, description="What to compute in. By default the model's own, unless the job needs more digits."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="The type of device to run on.")
    seed: Seed = Field(
        0,
        description="Of the random numbers. Without it a kind that has `drawn_seed` draws one, and others use 0.",
    )
    first_batch: Annotated[int, Field(ge=0), AtMost(2**31 - 1, "For other random numbers, change the seed")] = Field(
        0, description="Batch i draws its random numbers from `seed` and `first_batch + i`."
    )
    limits: Limits = Field(default_factory=Limits, description="On memory, files and time, up to the worker's own.")
    isolation: Literal["warm", "fresh"] = Field("warm", description="`fresh` gives the job a process of its own.")
    tags: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field(
        default_factory=list, max_length=32, description="To find the job by."
    )

    def code(self) -> Iterator[str]:
        """The digests of the files that hold the user's code."""
        return iter(())

    def ignored_fields(self) -> dict[str, str]:
        """Those that would have no effect, each with why. They are refused in a new job; a stored one still runs."""
        return {}

    @property
    def result_as_data(self) -> Stored | None:
        """The whole result that stands in place of the batches, if one does."""
        first, *others = self.data
        return Stored(job=first.job) if first.job is not None and first.key is None and not others else None

    @property
    def noise_seed(self) -> int:
        """Of what the passes over the data draw. Weights with no checkpoint come from `seed`."""
        return self.seed


class OnDevices(Request):
    """The field of the kinds that sum or join over batches."""

    devices: Annotated[Count, AtMost(MOST_DEVICES)] = Field(
        1, description="Share the batches among so many devices of one worker. The answer is that of one."
    )


class Spreading(OnDevices):
    """The field of the kinds that need only a few passes over the data."""

    spread: Annotated[Count, AtMost(MOST_SHARES)] | None = Field(
        None, description="Share the batches among so many jobs, on any workers, and merge their results."
    )

    @model_validator(mode="after")
    def _is_shared_one_way(self) -> Self:
        if self.spread is not None and self.devices > 1:
            raise ValueError("give devices or spread, not both. A spread uses every free device, of any worker")
        return self


class Resuming(Request):
    """The field of the kinds that save their state as they go."""

    resume: Stored | None = Field(
        None,
        description="The same job, sent earlier, which reached `limits.run_s` or `max_products`. Go on from there.",
    )


class ModelRequest(Request):
    """The fields of every kind that has a model."""

    model: Annotated[Model, Role.MODEL] = Field(description="The model, with its weights.")
    params: Annotated[list[Pattern], Field(min_length=1), FEW_PATTERNS] | None = Field(
        None, description="Patterns of the parameters' names, such as `fc.*`. By default all that require a gradient."
    )
    mode: Literal["train", "eval"] | None = Field(
        None, description="By default a module from the SDK stays as it was sent, and any other model is in `eval`."
    )
    autocast: Literal["bfloat16", "float16"] | None = Field(
        None, description="Run the model and the loss under `torch.autocast`, in this dtype."
    )
    env: Annotated[dict[VariableName, VariableValue], Field(max_length=200), Role.VARIABLES] | None = Field(
        None, description="The environment variables that the job gets."
    )
    unsent_env: Annotated[str, Role.SET_BY_SDK] = Field(
        "", max_length=2**16, description="Written by the SDK: digests of the names of the variables at home."
    )

    @field_validator("env")
    @classmethod
    def _leaves_the_sandbox_alone(cls, env: dict[str, str] | None) -> dict[str, str] | None:
        if own := [name for name in env or () if is_sandboxes_own(name)]:
            raise ValueError(f"{own[0]} is the sandbox's own, and cannot be set. Leave it out")
        return env

    def code(self) -> Iterator[str]:
        return (str(file.blob) for file in code_in(self.model))


class FreshNoise(ModelRequest):
    """The kinds of a training step, which with no `seed` draw other random numbers in every job."""

    drawn_seed: Seed | None = Field(
        None, description="What stands for `seed` in dropout and other noise. Drawn for you if neither is given."
    )

    @property
    def noise_seed(self) -> int:
        return self.seed if self.drawn_seed is None else self.drawn_seed

    @property
    def lacks_seed(self) -> bool:
        return self.drawn_seed is None and "seed" not in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_seed(self) -> Self:
        if self.drawn_seed is not None and "seed" in self.model_fields_set:
            raise ValueError("give seed or drawn_seed, not both")
        return self


class LossRequest(ModelRequest):
    """The fields of every kind that differentiates a loss."""

    needs_loss: ClassVar[bool] = True

    loss: Loss | None = Field(None, description="A named loss, or your own `loss(output, target)`.")
    loss_args: LossArgs | None = Field(None, description="The arguments of a named loss.")
    objective: Function | None = Field(
        None,
        description="In place of `loss`: your `objective(model, batch)`, which gives a scalar or `(loss, metrics)`.",
    )
    reduction: Literal["mean", "sum"] | None = Field(
        None,
        description="Whether a named loss is the mean over the data or the sum. For your own loss: how its batches "
        "combine, where that cannot be told.",
    )
    output_key: str | None = Field(None, description="The part of a structured output that the loss reads.")

    def functions(self) -> Iterator[tuple[str, Function]]:
        """The user's own, each with its field."""
        for field, function in (("loss", self.loss), ("objective", self.objective)):
            if isinstance(function, Function):
                yield field, function

    def code(self) -> Iterator[str]:
        yield from super().code()
        yield from (str(function.source.blob) for _, function in self.functions() if function.source is not None)

    @model_validator(mode="after")
    def _loss_fields_apply(self) -> Self:
        if self.loss is not None and self.objective is not None:
            raise ValueError("give loss or objective, not both")
        if self.loss is None and self.objective is None:
            if self.needs_loss:
                raise ValueError("loss has no default: name one, such as cross_entropy or mse, or give an objective")
            if self.loss_args is not None or self.reduction is not None:
                raise ValueError("loss_args and reduction apply only with a loss")
        name = self.loss if isinstance(self.loss, str) else None
        for argument in self.loss_args.model_dump(exclude_none=True) if self.loss_args else ():
            if argument not in LOSS_ARGS.get(name or "", ()):
                raise ValueError(f"loss_args.{argument} does not apply to {name or 'a function of your own'}")
        if self.reduction == "mean" and name in ("sum", "vjp"):
            raise ValueError(f"reduction is 'mean', but the loss {name} is always a sum")
        if self.output_key is not None and (self.objective is not None or name == "model"):
            raise ValueError("output_key applies only to a loss that reads the model's output")
        for field, function in self.functions():
            if function.source is None and not isinstance(self.model, ModuleModel):
                raise ValueError(f"{field}.source is required")
        return self


class WrtRequest(LossRequest):
    """The fields of the kinds that differentiate by the parameters, the input or both."""

    wrt: Wrt = Field("params", description="What the derivative is with respect to.")
    share_of: Batch | None = Field(
        None, description="If `data` is a share of a data set, its first batch, by which your own loss is weighed."
    )

    @model_validator(mode="after")
    def _params_apply(self) -> Self:
        if self.wrt == "input" and self.params is not None:
            raise ValueError("params does not apply with wrt='input'")
        return self


class MatrixRequest(Resuming, OnDevices, LossRequest):
    """The fields of the kinds that are about a curvature matrix."""

    matrix: Matrix = Field("hessian", description="Which curvature matrix of the loss.")

    @model_validator(mode="after")
    def _matrix_applies(self) -> Self:
        if self.matrix in ("ggn", "fisher") and (self.objective is not None or self.loss == "model"):
            raise ValueError(
                f"matrix: {self.matrix} needs the model's output apart from its loss, which an objective or "
                "loss='model' hides. Name a loss, such as causal_lm for a language model, or use matrix='hessian'"
            )
        return self


class SpectrumRequest(MatrixRequest):
    """The fields of the kinds that are about a matrix's eigenvalues."""

    groups: Groups | None = Field(
        None,
        description="Also answer for the block of each `layer`, or for that of each of these patterns of names.",
    )
    preconditioner: Shards | None = Field(
        None,
        description="A positive P shaped like the parameters, or in the SDK an Adam optimizer. The matrix M becomes "
        "P^-½·M·P^-½.",
    )


class IterativeRequest(MatrixRequest):
    """The fields of the kinds that multiply until a relative residual is below `tol`."""

    tol: Tolerance = Field(1e-4, description="The relative residual to reach.")
    max_products: Annotated[Count, FEW_PRODUCTS] = Field(1000, description="The most products to spend.")
    on_unconverged: Literal["raise", "warn"] = Field("raise", description="What to do if `tol` is not reached.")
