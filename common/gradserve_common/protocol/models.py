"""The formats in which a model travels."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gradserve_common.protocol.files import File, Shards, Strict

# A name in a file, such as `Net`, or in a module of an archive, such as `nets.resnet:build`.
CodeName = Annotated[str, Field(pattern=r"^([^\W\d][\w.]*:)?[^\W\d][\w.]*$", max_length=500)]


class ModuleModel(Strict):
    """Any `nn.Module`, as the SDK packs it."""

    format: Literal["module"]
    version: Literal[1]
    structure: File
    source: File
    checkpoint: Shards


class SourceModel(Strict):
    """A `.py` file or a zipped package, and the call that builds the model."""

    format: Literal["source"]
    source: File
    factory: CodeName
    args: list[Any] = Field(default_factory=list)
    kwargs: dict[str, Any] = Field(default_factory=dict)
    checkpoint: Shards | None = None
    checkpoint_key: str | None = None

    @model_validator(mode="after")
    def _key_needs_checkpoint(self) -> Self:
        if self.checkpoint_key is not None and self.checkpoint is None:
            raise ValueError("checkpoint_key needs a checkpoint")
        return self


Model = Annotated[ModuleModel | SourceModel, Field(discriminator="format")]


class Function(Strict):
    """A function of the user's. Without `source`, it was packed under `name` with a `module` model."""

    name: CodeName
    source: File | None = None
