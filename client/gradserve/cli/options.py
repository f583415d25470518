"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


def _in_a_folder(path: Path | None) -> Path | None:
    if path is not None and not path.parent.is_dir():
        raise BadParameter(f"there is no folder {path.parent}")
    return path


JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
Url = Annotated[str | None, Option(help="The service's address. [default: GRADSERVE_URL, or http://127.0.0.1:8000]")]
Json = Annotated[bool, Option("--json", help="Print records as JSON.")]
Out = Annotated[
    Path | None, Option(dir_okay=False, callback=_in_a_folder, help="Save the result in this safetensors file.")
]
