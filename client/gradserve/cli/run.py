"""`gradserve run`: one job, from files."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import gradserve
from gradserve.cli.models import named_code, named_model
from gradserve.cli.options import Json, Out, PlotFile, Url

KINDS = (
    "forward, grad, jvp, jacobian, hvp, eigen, trace, diagonal, density, solve, influence, deq, invertible, "
    "interp1d, probe or check."
)
MODELS = "net.py:Net, package:module:Net, a save_pretrained folder, a pickled model or a JSON file of layers."


def run(
    kind: Annotated[str, Argument(help=KINDS)],
    data: Annotated[list[Path], Option(help="A batch, or a folder of them. Repeat it for more.")],
    model: Annotated[str | None, Option(help=MODELS)] = None,
    kwargs: Annotated[str | None, Option(metavar="JSON", help="Keyword arguments for what builds it.")] = None,
    source: Annotated[Path | None, Option(help="The code of a pickled model's classes.")] = None,
    architecture: Annotated[str | None, Option(help="A class of transformers, in place of the config's.")] = None,
    checkpoint: Annotated[list[Path] | None, Option(help="Its weights: a file, shards or their folder.")] = None,
    checkpoint_key: Annotated[str | None, Option(help="Which weights, if the checkpoint has several.")] = None,
    loss: Annotated[str | None, Option(help="cross_entropy, mse, … or FILE:NAME.")] = None,
    objective: Annotated[str | None, Option(metavar="FILE:NAME", help="In place of --loss.")] = None,
    vector: Annotated[Path | None, Option(help="Shaped like the parameters.")] = None,
    input_vector: Annotated[Path | None, Option(help="Shaped like the input.")] = None,
    matrix: Annotated[str | None, Option(help="hessian, ggn, fisher or empirical_fisher.")] = None,
    damping: Annotated[float | None, Option(help="Adds so much of the identity.")] = None,
    k: Annotated[int | None, Option("--k", "-k", help="How many eigenvalues.")] = None,
    preconditioner: Annotated[Path | None, Option(help="Positive, and shaped like the parameters.")] = None,
    start: Annotated[Path | None, Option(help="The first Lanczos vector.")] = None,
    query: Annotated[Path | None, Option(help="The batch whose loss the samples influence.")] = None,
    tap: Annotated[list[str] | None, Option(metavar="PATTERN", help="Modules whose outputs to probe.")] = None,
    replace: Annotated[Path | None, Option(help="Gradients by tap name.")] = None,
    wrt: Annotated[str | None, Option(help="params, input or both.")] = None,
    params: Annotated[list[str] | None, Option(metavar="PATTERN", help="Only these, such as 'fc.*'.")] = None,
    mode: Annotated[str | None, Option(help="train or eval.")] = None,
    dtype: Annotated[str | None, Option(help="float32, float64 or bfloat16.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda.")] = None,
    seed: int | None = None,
    env: Annotated[list[str] | None, Option(metavar="NAME", help="An environment variable to send.")] = None,
    tag: Annotated[list[str] | None, Option(help="To find the job by.")] = None,
    other: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Any other field, such as limits.run_s=60.")
    ] = None,
    local: Annotated[bool, Option("--local", help="Start a service for this job alone.")] = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's id, and do not wait.")] = False,
    out: Out = None,
    plot: PlotFile = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Run one job. Exits 0, or 1 if it failed, 2 if it was refused, 3 if the service is unreachable."""
    from gradserve.cli.display import busy, follow, show_record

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
        "data": [file for path in data for file in _files(path)],
        "loss": named_code("--loss", loss) if loss and ":" in loss else loss,
        "objective": None if objective is None else named_code("--objective", objective),
        "tags": tag,
    }
    fields.update(vector=vector, input_vector=input_vector, wrt=wrt, params=params, taps=tap, replace=replace)
    fields.update(matrix=matrix, damping=damping, k=k, preconditioner=preconditioner, start=start, query=query)
    fields.update(mode=mode, dtype=dtype, device=device, seed=seed, env=env)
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
    value = _value(text)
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
    fields[name] = _value(text)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
