"""The options of `ldai flags pull` and `ldai flags push`."""

from pathlib import Path
from typing import Annotated

import typer

from ldai.cli._errors import report_errors
from ldai.cli._options import make_option
lazy from ldai.cli._flags_sync import pull_flags, push_judge

flags_app = typer.Typer(
    help="Copy AI configs from and to LaunchDarkly. Reads LAUNCHDARKLY_API_TOKEN, and "
    "LAUNCHDARKLY_API_URL if it is set.",
    no_args_is_help=True,
)

Project = Annotated[str, make_option("Key of the LaunchDarkly project.", metavar="KEY")]


@flags_app.command("pull")
def pull_command(
    project: Project,
    environment: Annotated[
        str, make_option("Key of the environment. Default: production.", metavar="KEY")
    ] = "production",
    out: Annotated[
        Path, make_option("Flags file to write. Default: flags.json.", metavar="FILE")
    ] = Path("flags.json"),
) -> None:
    """Write the variation that each AI config's default rule serves to a flags file."""
    with report_errors():
        pull_flags(project, environment, out)


@flags_app.command("push")
def push_command(
    flags: Annotated[Path, typer.Argument(help="A flags file, such as `ldai align` writes.")],
    project: Project,
    judge: Annotated[str, make_option("Key of the judge to push.", metavar="KEY")],
    variation: Annotated[
        str | None,
        make_option("Key of the new variation. Default: a hash of its content.", metavar="KEY"),
    ] = None,
) -> None:
    """Create a new variation of a judge, and verify it. What is served does not change."""
    with report_errors():
        push_judge(flags, project, judge, variation)
