"""The options of `gradserve run` that follow from the kinds' fields. It is imported only when that command is used."""

from collections import Counter
from collections.abc import Container
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any

from typer import Option, Typer
from typer.main import get_command

from gradserve.cli.models import named_code
from gradserve.cli.options import json_or_text
from gradserve_common.protocol.registry import KINDS, forms_of
from gradserve_common.protocol.roles import FieldForm, Role

METAVARS = {
    Role.BATCH: "FILE",
    Role.SHARDS: "FILE|ID",
    Role.TENSORS: "FILE|ID",
    Role.DIRECTIONS: "NAME|FILE|ID",
    Role.CHECKPOINTS: "FILE|FOLDER",
    Role.STORED: "ID",
    Role.FUNCTION: "FILE:NAME",
    Role.VARIABLES: "NAME",
    Role.PLAIN: "VALUE",
}


def field_options(taken: Container[str]) -> list[Any]:
    """One for each field of any kind, unless it is `taken`. Kinds may differ on its type, so it is read as text."""

    def declared() -> None: ...

    names = [name for name, form in forms_of("").items() if form.role in METAVARS and _option_name(name) not in taken]
    declared.__signature__ = Signature(list(map(_parameter, names)))  # type: ignore[attr-defined]
    app = Typer(add_completion=False, rich_markup_mode=None)
    app.command()(declared)
    return list(get_command(app).params)


def _option_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _parameter(name: str) -> Parameter:
    kinds = [kind for kind in KINDS.values() if name in kind.forms]
    form, option = kinds[0].forms[name], _option_name(name)
    descriptions = Counter(kind.request.model_fields[name].description or "" for kind in kinds)
    sentences = [descriptions.most_common(1)[0][0].replace("`", "")]
    if choices := dict.fromkeys(choice for kind in kinds for choice in kind.forms[name].choices):
        sentences.append(f"Takes {', '.join(choices)}.")
    if 2 * len(kinds) < len(KINDS):
        sentences.append(f"For {', '.join(kind.name for kind in kinds)}.")

    spellings, metavar = [option, f"-{name}"] if len(name) == 1 else [option], METAVARS[form.role]
    annotation: Any = str | None
    if all(kind.forms[name].is_flag for kind in kinds):
        annotation, spellings, metavar = bool | None, [f"{option}/--no-{option[2:]}"], ""
    elif form.role is Role.VARIABLES or any(kind.forms[name].is_list for kind in kinds):
        annotation = list[str] | None
        sentences.append("Repeat it for more.")
        if name.endswith("s") and not name.endswith("ies") and name[:-1] not in forms_of(""):
            spellings.append(option[:-1])  # as in --tag
    default = Option(None, *spellings, help=" ".join(sentences), metavar=metavar or None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def field_value(kind: str, name: str, given: Any) -> Any:
    """What the SDK takes for an option's text, or for its texts if it was repeated."""
    form = forms_of(kind)[name]
    if not isinstance(given, list | tuple):
        return _converted(name, form, given)
    values = [_converted(name, form, text) for text in given]
    if len(values) == 1 and values[0] in form.choices:
        return values[0]
    return values if form.is_list or form.role is Role.VARIABLES else values[-1]


def _converted(name: str, form: FieldForm, text: str | bool) -> Any:
    if isinstance(text, bool):
        return text
    if form.role is Role.FUNCTION and (":" in text or not form.choices):
        return named_code(_option_name(name), text)
    if form.role is not Role.PLAIN or form.is_text:
        return text
    for read in (int, float):
        with suppress(ValueError):
            return read(text)
    return json_or_text(text)
