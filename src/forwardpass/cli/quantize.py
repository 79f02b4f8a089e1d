"""`forwardpass quantize`: writes a model as one GGUF file."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from forwardpass.cli import terminal
from forwardpass.cli.options import POSITIVE, model_option
from forwardpass.errors import RequestError

if TYPE_CHECKING:
    from forwardpass.checkpoint.checkpoint import Checkpoint
    from forwardpass.models.vision.stored import StoredTower


@click.command()
@model_option
@click.option(
    "--quant",
    default="q4_k_m",
    metavar="TYPE",
    help="bf16, f16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0.",
)
@click.option(
    "-o",
    "--output",
    default=".",
    metavar="PATH",
    help="The file to write, or a folder for NAME-TYPE.gguf.",
)
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@click.option("-t", "--threads", type=POSITIVE, help="By default, one for each physical core.")
def quantize(model: str, quant: str, output: str, force: bool, threads: int | None) -> None:
    """Write a float model as a quantized GGUF file.

    The file holds the tokenizer and the chat template too, and llama.cpp can run it.
    Its path goes to stdout. A vision tower is written beside it, as mmproj-NAME.
    """
    from forwardpass.checkpoint.checkpoint import NO_MODELFILE
    from forwardpass.checkpoint.open import OLLAMA, open_checkpoint
    from forwardpass.convert.export import export
    from forwardpass.convert.mix import find_mix
    from forwardpass.convert.towers import write_tower
    from forwardpass.host import default_threads
    from forwardpass.models.load import check_architecture

    mix = find_mix(quant)
    checkpoint = open_checkpoint(model, vet=check_architecture)
    path = Path(os.path.expanduser(output))
    if path.is_dir() or output.endswith("/"):
        name = checkpoint.name.removeprefix(OLLAMA)
        name = re.sub(r"(?i)[-.](BF16|FP?16|FP?32)$|:.*", "", name).rpartition("/")[2]
        path /= f"{name}-{mix.name.upper()}.gguf"
    tower, sources = _tower_of(model, checkpoint, quant)
    tower_path = path.with_name(f"mmproj-{path.name}")
    for file in filter(Path.exists, [path, tower_path] if tower else [path]):
        if not file.is_file() or any(map(file.samefile, [*checkpoint.files, *sources])):
            raise RequestError(f"{file} is the source, or not a file; choose another --output")
        if not force:
            raise RequestError(f"{file} exists; add --force to replace it")
    start = time.perf_counter()
    # By default SIGTERM ends a process on the spot, which would leave the partial file behind.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        export(checkpoint, mix, path, threads or default_threads())
        if tower:
            write_tower(tower, tower_path, threads or default_threads())
            terminal.aside(f"Wrote its vision tower to {tower_path}")
    finally:
        signal.signal(signal.SIGTERM, usual)
    if checkpoint.modelfile != NO_MODELFILE:
        terminal.aside("The Modelfile's parameters, prompts and adapter are not in the new file")
    size, seconds = path.stat().st_size, time.perf_counter() - start
    terminal.aside(f"Wrote {size / 1e6:,.1f} MB of {mix.name} in {seconds:.1f} s")
    terminal.write(f"{path}\n")


def _tower_of(
    model: str, checkpoint: Checkpoint, quant: str
) -> tuple[StoredTower | None, tuple[Path, ...]]:
    """And the files that it is read from. One that lies within a GGUF model stays there."""
    from forwardpass.llm.sight import Sight
    from forwardpass.models.load import load_model
    from forwardpass.models.vision.kinds import kind_for
    from forwardpass.text.tokenizer.load import load_vocabulary

    if not kind_for(checkpoint):
        return None, ()
    sight = Sight(model, checkpoint, load_vocabulary(checkpoint), None)
    sight.join(load_model(checkpoint), quant)
    holder = sight.holder() if sight.kind else None
    if holder is None or (holder is checkpoint and checkpoint.format == "gguf"):
        return None, ()
    return sight.stored(), holder.files
