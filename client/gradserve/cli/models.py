"""What the options of `gradserve run` say about a model or a function."""

import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from typer import BadParameter

import gradserve

# A drive's letter is part of the path, and a package's name may have a module before it.
_FILE_AND_NAME = re.compile(r"(?P<path>(?:[A-Za-z]:[\\/])?.+?):(?P<name>(?:[\w.]+:)?[\w.]+)")
_FORMATS = {
    "Source": "a model given as FILE:NAME",
    "Pickled": "a pickled model",
    "Layers": "a JSON file of layers",
    "Pretrained": "a save_pretrained folder",
}


def named_code(option: str, text: str) -> "gradserve.Source":
    if not (match := _FILE_AND_NAME.fullmatch(text)):
        raise BadParameter(f"expected FILE:NAME, such as net.py:Net, not {text!r}", param_hint=option)
    return gradserve.Source(match["path"], match["name"])


def named_model(text: str | None, **options: Any) -> Any:
    """`options` are the model's fields, each named as its option is, and None where that was not given."""
    from gradserve._request.models import model_at

    given = {name: value for name, value in options.items() if value is not None}
    model: Any = None
    if text is not None:
        is_code = ":" in text.removeprefix(Path(text).drive) and not Path(text).exists()
        model = named_code("--model", text) if is_code else model_at(text)
    for name in given:
        if model is None or name not in {field.name for field in fields(model)}:
            problem = "it needs --model" if model is None else f"it does not apply to {_FORMATS[type(model).__name__]}"
            problem += ". For a job on each in a folder, use --checkpoints" if name == "checkpoint" and model else ""
            raise BadParameter(problem, param_hint=f"--{name.replace('_', '-')}")
    return model and replace(model, **given)
