"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def in_a_folder(path: Path | None) -> Path | None:
    if path is not None and not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}")
    return path


def _a_picture(path: Path | None) -> Path | None:
    """Before the job runs, and not after."""
    if path is not None:
        from gradserve._results.plot import format_of, require_matplotlib

        if format_of(path) != "svg":
            require_matplotlib()
    return in_a_folder(path)


JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
Url = Annotated[str | None, Option(help="The service's address. [default: GRADSERVE_URL, or http://127.0.0.1:8000]")]
Json = Annotated[bool, Option("--json", help="Print records as JSON.")]
PlotFile = Annotated[
    Path | None, Option(dir_okay=False, callback=_a_picture, help="Save the plot in this .svg, .png or .pdf file.")
]
Out = Annotated[
    Path | None, Option(dir_okay=False, callback=in_a_folder, help="Save the result in this safetensors file.")
]
