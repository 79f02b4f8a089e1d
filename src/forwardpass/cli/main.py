"""Finds the command, runs it, and turns each way it can end into a message and an exit status.

The command NAME is defined as NAME in the module `cli/NAME.py`. Only the module of the command
that runs is imported, and each imports the heavy parts inside its function: start-up is timed.
"""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

import click

from forwardpass.cli import terminal
from forwardpass.errors import ForwardPassError

COMMANDS = (
    "run",
    "chat",
    "serve",
    "batch",
    "embed",
    "rerank",
    "pull",
    "list",
    "rm",
    "ps",
    "info",
    "tokenize",
    "trace",
    "quantize",
    "perplexity",
    "bench",
    "cache",
)
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141
_COMPLETE = "_FORWARDPASS_COMPLETE"  # set by a shell that wants completions
# As llama.cpp and vLLM spell them.
_PEERS_FLAGS = {
    "-c --ctx-size --max-model-len": "--context",
    "-ngl --n-gpu-layers --gpu-layers --device": "--backend gpu, and --gpu-memory for a part",
    "--n-predict --predict --max-new-tokens": "--max-tokens",
    "--temp": "--temperature",
    "--repeat-penalty": "--repetition-penalty",
    "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype": "--kv",
    "--model-draft": "--draft",
    "-hf --hf-repo --model-url": "-m, which takes a hub id",
    "--system-prompt": "--system",
}
# Loading makes many objects and no garbage; at Python's own rate, collecting takes 8% of a start.
_OBJECTS_PER_COLLECTION = 100_000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"forwardpass.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:  # click knows no names to suggest
            raise click.NoSuchCommand(error.command_name, None, COMMANDS, ctx) from None


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(package_name="forwardpass", message="%(prog)s %(version)s")
def forwardpass() -> None:
    """Run language models on your own machine.

    Start with: forwardpass run "Why is the sky blue?"
    """


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    if asked := os.environ.get(_COMPLETE):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(forwardpass, {}, "forwardpass", _COMPLETE, asked))
    terminal.prepare_streams()
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    try:
        with terminal.showing_notices():
            status = _dispatch(list(arguments) or ["--help"])
        sys.stdout.flush()
        return status
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        _discard_stdout()
        return PIPE_CLOSED
    except click.ClickException as error:
        terminal.error(_explain(error))
        return error.exit_code
    except ForwardPassError as error:
        terminal.error(str(error))
    except MemoryError:
        terminal.error("out of memory: use a smaller model, --quant or --context")
    except OSError as error:
        cause = error.strerror or str(error)
        terminal.error(f"{error.filename}: {cause}" if error.filename else cause)
        _discard_stdout()
    return 1


def _dispatch(arguments: list[str]) -> int:
    for word in takewhile("--".__ne__, arguments):
        if word in ("-ngl", "-ctk", "-ctv", "-hf"):  # click would read their letters one by one
            raise click.NoSuchOption(word)
    # Not `forwardpass.main()`, which has its own ideas of how errors and closed pipes should end.
    try:
        with forwardpass.make_context("forwardpass", arguments) as context:
            forwardpass.invoke(context)
    except click.exceptions.Exit as request:
        return request.exit_code
    return 0


def _explain(error: click.ClickException) -> str:
    message = error.format_message().rstrip(".")
    if message.startswith("Got unexpected extra argument"):
        message += "; to name a model, use -m"
    if isinstance(error, click.NoSuchOption):
        for flags, ours in _PEERS_FLAGS.items():
            if error.option_name in flags.split():
                message = f"There is no {error.option_name}: use {ours}"
    stop = "" if message.endswith(("?", "?)")) else "."
    context = error.ctx if isinstance(error, click.UsageError) else None
    return f"{message}{stop} See {context.command_path if context else 'forwardpass'} --help."


def _discard_stdout() -> None:
    """Python flushes stdout as it exits, and would complain again of what it cannot write."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
