"""The registry of commands. Their modules import the work lazily, so `--help` is fast."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ldai._version import __version__
from ldai.cli._align_command import align_command
from ldai.cli._errors import report_errors
from ldai.cli._eval_command import eval_command
from ldai.cli._flags_command import flags_app
from ldai.cli._options import make_option
from ldai.cli._report_command import report
lazy from ldai.cli._check import check_flags
lazy from ldai.cli._init import write_starter_files

app = typer.Typer(
    help="Evaluate data sets with LLM judges, calibrate the judges, and gate CI.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # A traceback's locals would show judged text and credentials.
    rich_markup_mode=None,
)


class _GroupedHelpCommand(TyperCommand):
    """Lists options under their panels' headings, which typer does only in its Rich layout."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            default_heading = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = getattr(parameter, "rich_help_panel", None) or default_heading
            if help_record := parameter.get_help_record(ctx):
                sections.setdefault(heading, []).append(help_record)
        for heading, help_records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(help_records)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ldai {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, make_option("Print the version.", "--version", callback=_print_version)
    ] = False,
) -> None:
    pass


def init_command(
    directory: Annotated[Path, typer.Argument(help="The output directory.")] = Path(),
    model: Annotated[
        str | None,
        make_option(
            "Judge model. Default: that of a provider whose API key is set, else local.",
            metavar="ROUTE:NAME",
        ),
    ] = None,
) -> None:
    """Write a flags file, a suite and sample rows that run as they are. Overwrites nothing."""
    with report_errors():
        write_starter_files(directory, model)


def check_command(
    flags: Annotated[Path, make_option('A file of {"flagValues": {...}}.')],
    routes: Annotated[bool, make_option("Also check each config's route and credentials.")] = True,
) -> None:
    """Find invalid configs and templates, and missing credentials. Exits with 1 if it finds any."""
    with report_errors():
        status = check_flags(flags, routes=routes)
    raise typer.Exit(status)


app.command("init")(init_command)
app.command("check")(check_command)
app.command("eval", cls=_GroupedHelpCommand)(eval_command)
app.command("report", cls=_GroupedHelpCommand)(report)
app.command("align", cls=_GroupedHelpCommand)(align_command)
app.add_typer(flags_app, name="flags")
