"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import atexit
import errno
import gc
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import lpaa
from lpaa.cli import attack, audit, bench, score
from lpaa.errors import InputError, require_choice

log = logging.getLogger("lpaa")
app = typer.Typer(
    help="Measure how well adversarial images made on one classifier fool others.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"lpaa {lpaa.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the runs and the picture go.")] = Path(
        "lpaa-demo"
    ),
) -> None:
    """Attack a few photos, and draw what models that were never attacked make of them."""
    from lpaa.cli.tables import print_demo
    from lpaa.demo.run import run_demo

    print_demo(run_demo(out))


for command in (attack.attack, score.score, bench.bench, bench.report, audit.audit):
    app.command()(command)


@app.command("list")
def list_(
    kind: Annotated[str, Argument(metavar="attacks|defenses|suites")] = "attacks",
) -> None:
    """List what can be named on the command line."""
    from lpaa.cli.tables import print_list

    require_choice("What to list", kind, ("attacks", "defenses", "suites"))
    print_list(kind)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    atexit.register(_skip_last_collections)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            warnings.filterwarnings("ignore", "Image size")  # Pillow's; we have a limit of our own
            app(prog_name="lpaa")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        place = f" {error.filename}" if error.filename else ""
        cure = " Free some space and run again." * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        _fail(f"Cannot use{place or ' a file'}: {error.strerror or error}.{cure}")


def _skip_last_collections() -> None:
    """They take over a second. Without them Triton, which PyTorch imports, reports leaks."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
