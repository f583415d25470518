"""`gradserve run`: one job, from files."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option
from typer.core import TyperCommand

import gradserve
from gradserve.cli.models import named_model
from gradserve.cli.options import Json, Out, PlotFile, Url, json_or_text

MODELS = "net.py:Net, package:module:Net, a save_pretrained folder, a pickled model or a JSON file of layers."


class RunCommand(TyperCommand):
    """Adds an option for each field of the kinds. Those that were given reach `run` as its context's `obj`."""

    @cached_property
    def _field_options(self) -> list[Any]:
        from gradserve.cli.fields import field_options

        return field_options(taken={"--help", *(spelling for option in self.params for spelling in option.opts)})

    def get_params(self, ctx: Any) -> list[Any]:
        return [*super().get_params(ctx), *self._field_options]

    def invoke(self, ctx: Any) -> Any:
        values = {option.name: ctx.params.pop(option.name) for option in self._field_options}
        ctx.obj = {name: value for name, value in values.items() if value not in (None, (), [])}
        return super().invoke(ctx)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from gradserve_common.protocol.registry import KINDS

        with formatter.section("Kinds"):
            formatter.write_text(", ".join(KINDS))


def run(
    context: Context,
    kind: Annotated[str, Argument(help="One of the kinds below.")],
    data: Annotated[
        list[str], Option(metavar="PATH|ID", help="A batch, a folder of them or a job's result. Repeat it for more.")
    ],
    model: Annotated[str | None, Option(help=MODELS)] = None,
    kwargs: Annotated[str | None, Option(metavar="JSON", help="Keyword arguments for what builds it.")] = None,
    source: Annotated[Path | None, Option(help="The code of a pickled model's classes.")] = None,
    architecture: Annotated[str | None, Option(help="A class of transformers, in place of the config's.")] = None,
    checkpoint: Annotated[list[Path] | None, Option(help="Its weights: a file, shards or their folder.")] = None,
    checkpoint_key: Annotated[str | None, Option(help="Which weights, if the checkpoint has several.")] = None,
    other: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="A field or a part of one: limits.run_s=60.")
    ] = None,
    local: Annotated[bool, Option("--local", help="Start a service for this job alone.")] = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and do not wait.")] = False,
    out: Out = None,
    plot: PlotFile = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Run one job. Exits 0, or 1 if it failed, 2 if it was refused, 3 if the service is unreachable."""
    from gradserve._request.stored import is_result
    from gradserve.cli.display import busy, follow, show_record
    from gradserve.cli.fields import field_value

    if detach and (local or out or plot):
        raise BadParameter(
            "it does not go with --local, --out or --plot; `gradserve wait` takes the last two", None, None, "--detach"
        )
    fields: dict[str, Any] = {
        "model": named_model(
            model,
            kwargs=None if kwargs is None else _object(kwargs),
            source=source,
            architecture=architecture,
            checkpoint=checkpoint or None,
            checkpoint_key=checkpoint_key,
        ),
        "data": [file for text in data for file in ([text] if is_result(text) else _files(Path(text)))],
    }
    fields |= {name: field_value(kind, name, given) for name, given in context.obj.items()}
    for assignment in other or ():
        _assign(fields, assignment)

    with busy("Starting a service"):
        client = gradserve.local() if local else gradserve.Client(url)
    with client:
        with busy("Sending the job"):
            job = client.submit(kind, **fields)
        if not detach:
            follow(job, out, plot, as_json, cancel_if_interrupted=True)
        elif as_json:
            show_record(job.record, as_json)
        else:
            print(job.id)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise BadParameter(f"the folder {path} has no files", param_hint="--data")
    return sorted(files, key=_natural_order)


def _natural_order(file: Path) -> tuple[str, str]:
    """By name, with batch2 before batch10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(30), file.name), file.name


def _object(text: str) -> dict[str, Any]:
    value = json_or_text(text)
    if not isinstance(value, dict):
        raise BadParameter(
            f"""expected a JSON object, such as '{{"width": 64}}', not {text!r}""", param_hint="--kwargs"
        )
    return value


def _assign(fields: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    *parents, name = path.split(".")
    for parent in parents:
        fields = fields.setdefault(parent, {})
        if not isinstance(fields, dict):
            raise BadParameter(f"{parent} has no fields to set", param_hint="--set")
    if not equals or not name:
        raise BadParameter(f"expected FIELD=VALUE, not {assignment!r}", param_hint="--set")
    fields[name] = json_or_text(text)
