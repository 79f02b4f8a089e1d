"""The options that choose and load a model. Flags are named as the keywords of `LLM`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from forwardpass.cli.inputs import FileText, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
Keywords = dict[str, Any]

POSITIVE = click.IntRange(min=1)


def option_group(parameter: str, **options: Decorator) -> Decorator:
    """Adds the options to a command, which gets their values together, as a dict in `parameter`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**values: Any) -> None:
            group = {name: values.pop(name) for name in options}
            command(**values, **{parameter: group})

        decorated: Command = gather
        for option in reversed(options.values()):
            decorated = option(decorated)
        return decorated

    return decorate


def typed_options() -> list[click.Parameter]:
    """Those of the running command that its command line gives."""
    context, typed = click.get_current_context(), click.core.ParameterSource.COMMANDLINE
    return [
        p for p in context.command.params if context.get_parameter_source(p.name or "") is typed
    ]


def complete_model(context: click.Context, parameter: click.Parameter, start: str) -> list[Any]:
    """For a shell: the downloaded models whose names start so, or else files."""
    from click.shell_completion import CompletionItem

    from forwardpass.checkpoint.downloaded import downloaded_models

    names = [model.name for model in downloaded_models() if model.name.startswith(start)]
    return names or [CompletionItem(start, type="file")]


json_option = click.option("--json", "as_json", is_flag=True, help="Write the result as JSON.")
model_option = click.option(
    "-m",
    "--model",
    default=DEFAULT_MODEL,
    metavar="MODEL",
    shell_complete=complete_model,
    help="A hub id, ID:Q4_K_M, ollama:NAME, a folder or a GGUF file.",
)
kv_option = click.option(
    "--kv", type=click.Choice(["f32", "f16", "q8_0"]), default="f16", help="KV cache type."
)
context_option = click.option(
    "--context", type=int, help="The most tokens in a sequence; by default the model's own."
)
backend_option = click.option(
    "--backend",
    type=click.Choice(["cpu", "gpu", "reference"]),
    default="cpu",
    help="Generated kernels for the CPU or for a GPU, or plain NumPy.",
)
gpu_memory_option = click.option(
    "--gpu-memory",
    metavar="SIZE",
    callback=parse_size,
    help="With --backend gpu: use at most this much, such as 6GB. The rest stays on the CPU.",
)

_LOADING = {
    "model": model_option,
    "quant": click.option(
        "--quant",
        metavar="TYPE",
        help="Quantize a float model at load: q8_0, q6_k, q5_k_m, q4_k_m or q4_0.",
    ),
    "mmproj": click.option(
        "--mmproj", metavar="FILE", help="A GGUF vision tower; by default, the model's own."
    ),
    "context": context_option,
    "kv": kv_option,
    "threads": click.option(
        "-t", "--threads", type=int, help="By default, one for each physical core."
    ),
    "backend": backend_option,
    "gpu_memory": gpu_memory_option,
    "memory": click.option(
        "--memory",
        metavar="SIZE",
        callback=parse_size,
        help="Use at most this much, such as 12GB. Weights that don't fit stay on the disk.",
    ),
    "lora": click.option(
        "--lora", metavar="ADAPTER", help="A LoRA adapter: hub id, folder or file."
    ),
}

ENGINE_OPTIONS = {
    **_LOADING,
    "draft": click.option(
        "--draft",
        default="auto",
        metavar="SOURCE",
        callback=lambda context, option, value: None if value.lower() == "none" else value,
        help="What drafts for speculation: auto, ngram, mtp, q4_0, none, or a smaller model.",
    ),
    "chat_template": click.option(
        "--chat-template", type=FileText(), help="A Jinja template to use instead of the model's."
    ),
    "prefix_cache": click.option(
        "--prefix-cache/--no-prefix-cache",
        default=True,
        help="Reuse the work done for prompts that start alike.",
    ),
    "disk_cache": click.option(
        "--disk-cache",
        metavar="FOLDER",
        help="Keep that work in this folder too, for later runs. It holds what the prompts said.",
    ),
}

# Both give the command `settings`, to open the model with: `Service(**settings)`.
model_options = option_group("settings", **_LOADING)
engine_options = option_group("settings", **ENGINE_OPTIONS)


def _needs_ray(context: click.Context, option: click.Parameter, replicas: int | None) -> int | None:
    if replicas and not context.params["address"]:
        raise click.UsageError("--replicas needs --ray")
    return replicas


ray_option = click.option(
    "--ray",
    "address",
    is_eager=True,
    metavar="ADDRESS",
    help="Run on the Ray cluster at HOST:PORT, or on a new one: local. Needs the ray extra.",
)
replicas_option = click.option(
    "--replicas",
    type=POSITIVE,
    callback=_needs_ray,
    help="With --ray: how many engines, each with --threads CPUs. By default, one for each node.",
)
