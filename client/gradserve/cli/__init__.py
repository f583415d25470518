"""The command line. Its modules import the SDK only inside commands, so that `--help` is instant."""

import sys

import typer

from gradserve.cli import doctor, jobs, keys, roles, run
from gradserve.errors import GradserveError, JobError, Unreachable

FAILED, REFUSED, UNREACHABLE = 1, 2, 3

app = typer.Typer(
    help="Derivatives of PyTorch models, from a service. Commands find it by GRADSERVE_URL and GRADSERVE_API_KEY.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (roles.serve, roles.api, roles.worker, run.run, jobs.jobs, jobs.show, jobs.wait, jobs.logs, jobs.cancel):
    app.command(cls=run.RunCommand if command is run.run else None)(command)
app.command()(doctor.doctor)
app.add_typer(keys.app, name="keys")


def main() -> None:
    try:
        app(prog_name="gradserve")
    except GradserveError as error:
        from gradserve.cli.display import show_error

        show_error(error)
        sys.exit(FAILED if isinstance(error, JobError) else UNREACHABLE if isinstance(error, Unreachable) else REFUSED)
