"""`gradserve run`: one job, from files."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option
from typer.core import TyperCommand

import gradserve
from gradserve.cli.models import named_model
from gradserve.cli.options import Json, PlotFile, Url, in_a_folder, json_or_text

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
        list[str],
        Option(metavar="PATH|ID", help="A batch, a table, a folder of them or a job's result. Repeat it for more."),
    ],
    model: Annotated[str | None, Option(help=MODELS)] = None,
    kwargs: Annotated[str | None, Option(metavar="JSON", help="Keyword arguments for what builds it.")] = None,
    source: Annotated[Path | None, Option(help="The code of a pickled model's classes.")] = None,
    architecture: Annotated[str | None, Option(help="A class of transformers, in place of the config's.")] = None,
    checkpoint: Annotated[list[Path] | None, Option(help="Its weights: a file, shards or their folder.")] = None,
    checkpoint_key: Annotated[str | None, Option(help="Which weights, if the checkpoint has several.")] = None,
    checkpoints: Annotated[Path | None, Option(metavar="FOLDER", help="Run a job for each checkpoint in it.")] = None,
    sum_scores: Annotated[
        Path | None, Option(dir_okay=False, callback=in_a_folder, help="With --checkpoints: save the scores' sum here.")
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A table's column to predict. Repeat it for more.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--columns", "--column", metavar="COLUMN", help="A table's inputs. By default all others."),
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="A table's rows in each batch.")] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="A table's decimal mark, if it is ambiguous.")] = None,
    other: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="A field or a part of one: limits.run_s=60.")
    ] = None,
    local: Annotated[bool, Option("--local", help="Start a service for this job alone.")] = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and do not wait.")] = False,
    out: Annotated[
        Path | None,
        Option(callback=in_a_folder, help="Save the result in this safetensors file, or a sweep's in this folder."),
    ] = None,
    plot: PlotFile = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Run one job. Exits 0, or 1 if it failed, 2 if it was refused, 3 if the service is unreachable."""
    from gradserve.cli.data import with_batches
    from gradserve.cli.display import busy, follow, show_record
    from gradserve.cli.fields import field_value

    if detach and (local or out or plot):
        raise BadParameter(
            "it does not go with --local, --out or --plot; `gradserve wait` takes the last two", None, None, "--detach"
        )
    _check_sweep(checkpoints, {"--detach": detach, "--checkpoint": checkpoint}, out, plot, sum_scores)
    fields: dict[str, Any] = {
        "model": named_model(
            model,
            kwargs=None if kwargs is None else _object(kwargs),
            source=source,
            architecture=architecture,
            checkpoint=checkpoint or None,
            checkpoint_key=None if checkpoints else checkpoint_key,
        ),
        "data": data,
    }
    fields |= {name: field_value(kind, name, given) for name, given in context.obj.items()}
    table = {"target": target[0] if target and len(target) == 1 else target, "columns": columns}
    given = table | {"batch_size": batch_size, "decimal": decimal}
    fields = with_batches(kind, fields, {name: value for name, value in given.items() if value})
    for assignment in other or ():
        _assign(fields, assignment)

    with busy("Starting a service"):
        client = gradserve.local() if local else gradserve.Client(url)
    with client:
        if checkpoints is not None:
            from gradserve.cli.sweeps import run_sweep, save_sweep

            fields |= {"checkpoints": checkpoints, "checkpoint_key": checkpoint_key}
            save_sweep(client, run_sweep(client, kind, fields, as_json), out, plot, sum_scores)
            return
        with busy("Sending the job"):
            job = client.submit(kind, **fields)
        if not detach:
            follow(job, out, plot, as_json, cancel_if_interrupted=True)
        elif as_json:
            show_record(job.record, as_json)
        else:
            print(job.id)


def _check_sweep(
    checkpoints: Path | None, at_odds: dict[str, object], out: Path | None, plot: Path | None, summed: Path | None
) -> None:
    if checkpoints is None and summed is not None:
        raise BadParameter("it needs --checkpoints", param_hint="--sum-scores")
    if out is not None and out.exists() and out.is_dir() != (checkpoints is not None):
        problem = f"{out} is a directory" if out.is_dir() else f"a sweep is saved in a folder, and {out} is a file"
        raise BadParameter(problem, param_hint="--out")
    if checkpoints is not None and (odd := [option for option, value in at_odds.items() if value]):
        raise BadParameter("it does not go with --checkpoints", param_hint=odd[0])
    if checkpoints is not None and plot is not None:
        from gradserve._results.plot import require_matplotlib

        require_matplotlib()  # the service draws only a job's plot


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
