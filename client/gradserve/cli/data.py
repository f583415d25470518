"""What the options of `gradserve run` say about batches."""

from pathlib import Path
from typing import Any

from typer import BadParameter

import gradserve
from gradserve._request.model_files import in_natural_order
from gradserve._request.stored import is_result
from gradserve_common.protocol.registry import forms_of
from gradserve_common.protocol.roles import Role

TABLES = {".csv", ".tsv", ".parquet", ".pq"}
TENSORS = {".pt", ".pth", ".npy", ".npz", ".safetensors", ".pkl"}


def _named(texts: list[str], option: str, table: dict[str, Any]) -> list[Any]:
    """`table` has the options for tables that were given. With any, a file is a table unless it is named as tensors."""
    found: list[Any] = []
    for text in texts:
        if is_result(text):
            found.append(text)
            continue
        for file in _files(Path(text), option):
            suffixes = {suffix.lower() for suffix in file.suffixes}
            is_table = not suffixes & TENSORS and (table or suffixes & TABLES)
            found.append(gradserve.Table(file, **table) if is_table else file)
    return found


def _files(path: Path, option: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
    if not files:
        raise BadParameter(f"the folder {path} has no files", param_hint=option)
    return in_natural_order(files)


def with_batches(kind: str, fields: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    """The fields, with the texts of those that hold batches read."""
    forms, read, has_table = forms_of(kind), {}, False
    for name, given in fields.items():
        if name in forms and forms[name].role is Role.BATCH:
            batches = _named(given if forms[name].is_list else [given], f"--{name}", table)
            read[name] = batches if forms[name].is_list or len(batches) > 1 else batches[0]
            has_table |= any(isinstance(batch, gradserve.Table) for batch in batches)
    if table and not has_table:
        option = f"--{min(table).replace('_', '-')}"
        raise BadParameter("it applies to a table, and the data is files of tensors", param_hint=option)
    return fields | read
