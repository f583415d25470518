"""The formats in which a model travels."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gradserve_common.protocol.counts import AtMost
from gradserve_common.protocol.files import Code, File, Shards, Strict

# A name in a file, such as `Net`, or in a module of an archive, such as `nets.resnet:build`.
CodeName = Annotated[str, Field(pattern=r"^([^\W\d][\w.]*:)?[^\W\d][\w.]*$", max_length=500)]
FEW_LAYERS = AtMost(100_000, "Send the code that builds them, in the source format")


def _is_no_result(checkpoint: Shards) -> Shards:
    if checkpoint.job is not None:
        raise ValueError("a job's result does not hold its model's weights. Name their blob, as that job did")
    return checkpoint


Checkpoint = Annotated[Shards, AfterValidator(_is_no_result)]


class Whole(Strict):
    """A model that brings its weights. Other `weights` may be loaded over them, and need not have the frozen ones."""

    weights: Checkpoint | None = None
    weights_key: str | None = None

    @model_validator(mode="after")
    def _key_needs_weights(self) -> Self:
        if self.weights_key is not None and self.weights is None:
            raise ValueError("weights_key needs weights")
        return self


class ModuleModel(Whole):
    """Any `nn.Module`, as the SDK packs it."""

    format: Literal["module"]
    version: Literal[1]
    structure: File
    source: File
    checkpoint: Checkpoint


class _Built(Strict):
    """A model that is built first, and then given its weights. Without them it keeps those drawn from the seed."""

    checkpoint: Checkpoint | None = None
    checkpoint_key: str | None = None

    @model_validator(mode="after")
    def _key_needs_checkpoint(self) -> Self:
        if self.checkpoint_key is not None and self.checkpoint is None:
            raise ValueError("checkpoint_key needs a checkpoint")
        return self


class SourceModel(_Built):
    """A `.py` file or a zipped package, and the call that builds the model."""

    format: Literal["source"]
    source: Code
    factory: CodeName
    args: list[Any] = Field(default_factory=list)
    kwargs: dict[str, Any] = Field(default_factory=dict)


class PickleModel(Whole):
    """What `torch.save(model)` wrote, and the source of any classes of the user's that it names."""

    format: Literal["pickle"]
    checkpoint: File
    checkpoint_key: str | None = None
    source: Code | None = None


class Layer(Strict):
    """A module of `torch.nn` and its arguments, or a `Sequential` and its `layers`."""

    type: Annotated[str, Field(max_length=200)]
    name: Annotated[str, Field(pattern=r"^[^.]+$", max_length=200)] | None = None
    args: list[Any] = Field(default_factory=list)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    layers: Annotated[list["Layer"], FEW_LAYERS] | None = None

    @model_validator(mode="after")
    def _has_layers_or_arguments(self) -> Self:
        if self.layers is not None and (self.args or self.kwargs):
            raise ValueError("give layers or arguments, not both")
        return self


class LayersModel(_Built):
    """A stack of `torch.nn` modules, which needs no code."""

    format: Literal["layers"]
    layers: Annotated[list[Layer], Field(min_length=1), FEW_LAYERS]


class TransformersModel(Strict):
    """What `save_pretrained` wrote. `architecture` names another class than the one in the config."""

    format: Literal["transformers"]
    config: File
    generation_config: File | None = None
    checkpoint: Checkpoint
    architecture: Annotated[str, Field(pattern=r"^[A-Za-z]\w*$", max_length=200)] | None = None


Model = Annotated[
    ModuleModel | SourceModel | PickleModel | LayersModel | TransformersModel, Field(discriminator="format")
]


def code_in(model: Model) -> list[File]:
    """The files for whose digests a sandbox stays warm."""
    if isinstance(model, PickleModel):
        return [model.source or model.checkpoint]  # a pickle is a program too
    return [model.source] if isinstance(model, ModuleModel | SourceModel) else []


class Function(Strict):
    """A function of the user's. Without `source`, it was packed under `name` with a `module` model."""

    name: CodeName
    source: Code | None = None
