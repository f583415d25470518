"""How a request names its files, and the results of earlier jobs."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gradserve_common.protocol.counts import AtMost

DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
JOB_ID_PATTERN = r"^[0-9a-f]{20}$"
JobId = Annotated[str, Field(pattern=JOB_ID_PATTERN)]
ColumnName = Annotated[str, Field(pattern=r"\S", max_length=1000)]
Columns = Annotated[list[ColumnName], Field(min_length=1), AtMost(100_000)]
TABLE_FIELDS = ("target", "columns", "batch_size", "decimal")
TABLE_BATCH_SIZE = 1024
_BESIDE_THE_FORM = frozenset({"name", "key", *TABLE_FIELDS})


class Strict(BaseModel):
    """A part of a request: it has no unknown field, and no value is coerced."""

    # An infinity among a factory's arguments or inline numbers would otherwise be stored as null.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, ser_json_inf_nan="constants")


class Stored(Strict):
    """The whole result of an earlier job, which the service still has. The id alone says the same."""

    job: JobId = Field(description="The id of a job of yours that has succeeded.")

    @model_validator(mode="before")
    @classmethod
    def _may_be_the_id(cls, value: object) -> object:
        return {"job": value} if isinstance(value, str) else value


class File(Strict):
    """An uploaded blob, or a part of the same multipart request."""

    blob: Digest | None = Field(None, description="The digest that the upload gave.")
    part: str | None = Field(None, description="The name of the part.")
    name: Annotated[str, Field(max_length=255, description="What to call the file in messages.")] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = {form: value for form, value in self.__dict__.items() if form not in _BESIDE_THE_FORM}
        if sum(value is not None for value in forms.values()) != 1:
            raise ValueError(f"give exactly one of {', '.join(forms)}")
        return self


class Code(File):
    """A `.py` file or a zipped package, or the text of one file."""

    inline: str | None = Field(None, description="The text itself. The service stores it as a blob.")


class Tensors(File):
    """A file of tensors, the tensors themselves as nested JSON arrays, or those in an earlier job's result."""

    inline: dict[str, Any] | list[Any] | None = Field(
        None, description="Nested lists of numbers, by name: a batch's `input` and `target`, or a vector's parameters."
    )
    job: JobId | None = Field(None, description="The id of a job of yours that has succeeded.")
    key: Annotated[str, Field(max_length=200)] | None = Field(
        None, description="With `job`: which of the tensors that it returns, such as `input_grad`."
    )

    @model_validator(mode="after")
    def _key_needs_job(self) -> Self:
        if self.key is not None and self.job is None:
            raise ValueError("key names a part of a job's result, so it needs job")
        return self


class BatchFile(Tensors):
    """A file of batches. With `target`, `columns`, `batch_size` or `decimal`, it is a table: CSV or Parquet."""

    target: ColumnName | Columns | None = Field(None, description="A table's column to predict, or several.")
    columns: Columns | None = Field(None, description="A table's inputs, in order. By default all other columns.")
    batch_size: Annotated[int, Field(gt=0, lt=2**53)] | None = Field(
        None, description=f"A table's rows in each batch. By default {TABLE_BATCH_SIZE:,}."
    )
    decimal: Literal[".", ","] | None = Field(None, description="A table's decimal mark, where it cannot be told.")

    @property
    def is_table(self) -> bool:
        return any(getattr(self, field) is not None for field in TABLE_FIELDS)

    @model_validator(mode="after")
    def _table_is_a_file(self) -> Self:
        if self.is_table and (self.inline is not None or self.job is not None):
            raise ValueError(f"{', '.join(TABLE_FIELDS)} apply to a table, which is sent as a blob or a part")
        return self


class Shard(File):
    """A file of tensors by name, or one whose whole content stands under `key`."""

    key: str | None = None


class Shards(Tensors):
    """A parameter-shaped value, which may be spread over several files that are merged by key."""

    shards: Annotated[list[Shard], Field(min_length=1), AtMost(100_000, "Join some of them")] | None = None


def files_in(value: object) -> Iterator[File]:
    """Every blob, part and piece of inline code in a request, or in a piece of one."""
    if isinstance(value, Code) or (isinstance(value, File) and (value.blob is not None or value.part is not None)):
        yield value
    elif isinstance(value, Shards):
        yield from value.shards or ()
    elif isinstance(value, Strict) and not isinstance(value, File):
        for field in value.__dict__.values():
            if isinstance(field, Strict | list):
                yield from files_in(field)
    elif isinstance(value, list):
        for item in value:
            yield from files_in(item)


def results_in(request: Strict) -> dict[str, str]:
    """The jobs whose results a request names, each with the first field that does."""
    fields: dict[str, str] = {}
    for field, value in request.__dict__.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Stored | Tensors) and item.job is not None:
                fields.setdefault(item.job, field)
    return fields
