"""`forwardpass serve`"""

import gc
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import click

from forwardpass.cli import terminal
from forwardpass.cli.inputs import parse_size
from forwardpass.cli.options import (
    DEFAULT_MODEL,
    ENGINE_OPTIONS,
    POSITIVE,
    Decorator,
    Keywords,
    complete_model,
    option_group,
    ray_option,
    replicas_option,
)
from forwardpass.errors import RequestError
from forwardpass.host import share_one_heap
from forwardpass.server.durations import read_duration
from forwardpass.server.settings import ServerSettings, Wanted

KEY_VARIABLE = "FORWARDPASS_API_KEY"
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
_OBJECTS_PER_COLLECTION = 5_000  # `main` puts collections off, but a server runs for weeks
_OF_ONE_MODEL = ("lora", "adapters", "mmproj", "chat_template")


def _read_key(context: click.Context, option: click.Parameter, key: str | None) -> str | None:
    """An empty key is more likely an unset shell variable than a wish to let everyone in."""
    key = os.environ.get(KEY_VARIABLE) if key is None else key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise click.BadParameter(f"the key here or in {KEY_VARIABLE} is empty or not plain ASCII")
    return key


def key_option(meaning: str) -> Decorator:
    help = f"{meaning}. {KEY_VARIABLE} keeps it out of the process list."
    return click.option("--api-key", metavar="KEY", callback=_read_key, help=help)


def _read_origins(
    context: click.Context, option: click.Parameter, origins: Sequence[str]
) -> tuple[str, ...]:
    for origin in origins:
        if not re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+/?", origin):
            raise click.BadParameter(f"{origin!r} is not of the form https://example.com:3000")
    return tuple(origin.lower().rstrip("/") for origin in origins)


def _read_adapters(
    context: click.Context, option: click.Parameter, pairs: Sequence[str]
) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not (name and source) or name in adapters:
            raise click.BadParameter(f"{pair!r} is not NAME=ADAPTER with a name of its own")
        adapters[name] = source
    return adapters


def _read_models(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> list[Wanted]:
    """A model that is given twice is one model, with the aliases of both."""
    if context.get_parameter_source("models") is click.core.ParameterSource.DEFAULT:
        return []
    aliases: dict[str, list[str]] = {}
    for text in given:
        pair = re.fullmatch(r"(\w[\w.:/-]*)=(.+)", text)
        alias, source = pair.groups() if pair and not os.path.exists(text) else ("", text)
        aliases.setdefault(source, []).extend([alias] if alias else [])
    return [Wanted({"model": s}, tuple(dict.fromkeys(names))) for s, names in aliases.items()]


def _read_file(context: click.Context, option: click.Parameter, path: str | None) -> list[Wanted]:
    from forwardpass.cli.server_file import ServerFile

    return ServerFile(path, context).read() if path else []


def _read_keep_alive(
    context: click.Context, option: click.Parameter, text: str | None
) -> float | None:
    try:
        return None if text is None else read_duration(text)
    except RequestError as error:
        raise click.BadParameter(str(error)) from None


def _read_limit(context: click.Context, option: click.Parameter, text: str) -> int | None:
    return 0 if text == "0" else parse_size(context, option, text)


@click.command()
@click.option(
    "-m",
    "--model",
    "models",
    multiple=True,
    default=[DEFAULT_MODEL],
    metavar="[NAME=]MODEL",
    callback=_read_models,
    shell_complete=complete_model,
    help="A hub id, ID:Q4_K_M, ollama:NAME, a folder or a GGUF file. Repeatable.",
)
@click.option("--all", "downloaded", is_flag=True, help="Also offer every downloaded model.")
@click.option(
    "--config",
    "in_file",
    metavar="FILE",
    is_eager=True,
    callback=_read_file,
    help="A TOML file of these options, and of models with their own.",
)
@click.option(
    "--keep-alive",
    metavar="TIME",
    callback=_read_keep_alive,
    help="How long an idle model stays loaded, such as 1h; -1 is for ever. By default 5m, but a "
    "lone model stays.",
)
@option_group(
    "settings",
    **{name: option for name, option in ENGINE_OPTIONS.items() if name != "model"},
    adapters=click.option(
        "--adapter",
        "adapters",
        multiple=True,
        metavar="NAME=ADAPTER",
        callback=_read_adapters,
        help="Also serve this LoRA adapter, as the model NAME. Repeatable.",
    ),
)
@click.option(
    "--host",
    metavar="ADDRESS",
    default=DEFAULT_HOST,
    help="The address to listen on; 0.0.0.0 is all.",
)
@click.option(
    "--port",
    metavar="PORT",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    help="0 takes a free one. Ollama's applications look at 11434.",
)
@option_group(
    "access",
    api_key=key_option("Ask clients for this key"),
    allowed_hosts=click.option(
        "--allow-host",
        "allowed_hosts",
        multiple=True,
        metavar="NAME",
        help="A name by which clients reach the server, or * for any. Repeatable.",
    ),
    allowed_origins=click.option(
        "--allow-origin",
        "allowed_origins",
        multiple=True,
        metavar="ORIGIN",
        callback=_read_origins,
        help="A site whose pages may call the server, or * for any. Repeatable.",
    ),
    max_queue=click.option(
        "--max-queue",
        metavar="N",
        type=POSITIVE,
        default=ServerSettings.max_queue,
        help="The most answers in progress; more get status 429.",
    ),
    stored_responses=click.option(
        "--stored-responses",
        metavar="SIZE",
        default=f"{ServerSettings.stored_responses >> 20}MiB",
        callback=_read_limit,
        help="Memory for the responses that previous_response_id continues; 0 keeps none.",
    ),
)
@ray_option
@replicas_option
def serve(
    models: list[Wanted],
    downloaded: bool,
    in_file: list[Wanted],
    keep_alive: float | None,
    settings: Keywords,
    host: str,
    port: int,
    access: Keywords,
    address: str | None,
    replicas: int | None,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs, and a chat page.

    Several models load on demand, and share --memory and --threads.
    """
    share_one_heap()
    from forwardpass.checkpoint.hub import forbid_downloads
    from forwardpass.server import listening
    from forwardpass.server.app import create_app
    from forwardpass.server.pool.catalog import Catalog
    from forwardpass.server.pool.pool import Pool

    wanted = [*models, *in_file] or ([] if downloaded else [Wanted({"model": DEFAULT_MODEL})])
    is_single = len(wanted) == 1 and not downloaded
    own = {name: value for name in _OF_ONE_MODEL if (value := settings.pop(name))}
    if own and not is_single:
        flag = "--" + min(own).removesuffix("s").replace("_", "-")
        raise click.UsageError(f"{flag} is for one model: put it in that model's table in --config")
    wanted = [replace(each, settings=_with_adapters({**each.settings, **own})) for each in wanted]
    if address and (not is_single or wanted[0].aliases or keep_alive is not None):
        raise click.UsageError("--ray serves one model, always loaded and under its own name")
    access["allowed_hosts"] += (host,)
    limits = ServerSettings(**access)

    with listening.listen(host, port) as listener, ExitStack() as stack:
        if address:
            from forwardpass.cluster.serving import deployed

            settings |= {"lora": None, **wanted[0].settings}
            name, app = stack.enter_context(deployed(listener, settings, limits, address, replicas))
        else:
            memory = settings.pop("memory")
            pool = stack.enter_context(
                Pool(Catalog(wanted, settings, downloaded), memory, keep_alive)
            )
            forbid_downloads()
            name = ", ".join(each.name for each in pool.catalog.listed()) or "no model yet"
            app = create_app(pool, limits)
        if not (access["api_key"] or listening.is_loopback(listener)):
            terminal.aside("Anyone who can reach this machine can use the model: see --api-key.")
        url = listening.url_of(listener)
        terminal.write(
            f"Serving {name}\n  chat page     {url}\n"
            f"  OpenAI API    {url}/v1\n  Anthropic API {url}\n  Ollama API    {url}\n"
        )
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        listening.run(app, listener)


def _with_adapters(settings: Keywords) -> Keywords:
    """To a `Service`, named adapters are its `lora` too."""
    if adapters := settings.pop("adapters", None):
        if settings.get("lora"):
            raise click.UsageError(
                "--lora and --adapter exclude each other: name each with --adapter"
            )
        settings["lora"] = adapters
    return settings
