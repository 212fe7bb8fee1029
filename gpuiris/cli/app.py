"""The table of commands. Each one's parameters are named as those of the library's verb."""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import gpuiris
from gpuiris.cli import (
    gallery_commands,
    registry_commands,
    research_commands,
    search_commands,
    template_commands,
)

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Searching": [
        search_commands.identify,
        search_commands.dedup,
        search_commands.recluster,
        search_commands.compare,
        search_commands.run,
    ],
    "Running a registry": [
        registry_commands.admit,
        registry_commands.cases,
        registry_commands.decide,
        registry_commands.verify,
        registry_commands.relabel,
        registry_commands.show,
        registry_commands.log,
    ],
    "Galleries": [
        gallery_commands.enroll,
        gallery_commands.remove,
        gallery_commands.index,
        gallery_commands.info,
        gallery_commands.export,
        gallery_commands.repair,
    ],
    "Making templates": [template_commands.encode, template_commands.synth],
    "Trying and measuring": [
        research_commands.demo,
        research_commands.evaluate,
        research_commands.plan,
        search_commands.doctor,
    ],
}


class StrictCommand(TyperCommand):
    """Refuses a repeated option that takes one value. By default the last value would win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            plain_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not plain_flag:
                raise typer.BadParameter(
                    f"it is given {count} times, and takes one value. Keep one.",
                    param_hint=" / ".join([*option.opts, *option.secondary_opts]),
                )
        return super().parse_args(ctx, args)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuiris {gpuiris.__version__}")
        raise typer.Exit


# A traceback with local variables would print templates.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(cls=StrictCommand, rich_help_panel=panel)(command)


@app.callback()
def overview(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Batch iris identification and de-duplication on GPUs and CPUs."""
