"""Writes the reference of the command line: each command's own `--help`."""

from typer.main import get_command

from gradserve.cli import app


def markdown():
    return "\n\n".join(_sections(get_command(app), "gradserve", None))


def _sections(command, name, parent):
    context = command.context_class(command, info_name=name, parent=parent, terminal_width=88, max_content_width=88)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _sections(child, child_name, context)
