"""Other engines that see. Each runs the very files that we do."""

import base64
import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Self

from PIL import Image

from forwardpass.bench.llama_cpp_python import open_llama
from forwardpass.errors import RequestError
from forwardpass.llm.sight import Sight

LLAMA_CPP, TRANSFORMERS = "llama-cpp-python", "transformers"
_SETTINGS = {LLAMA_CPP: ("fa=1", "fa=0"), TRANSFORMERS: ("dtype=float32", "dtype=bfloat16")}

Ask = Callable[[bytes, str], int]  # reads a picture and a question; gives the prompt's tokens


@dataclass(frozen=True)
class Peer:
    name: str
    model: str
    tower: str
    threads: int

    @classmethod
    def of(cls, given: str, sight: Sight, threads: int) -> Self:
        name, model, tower = given.partition(",")[0], sight.checkpoint, sight.holder()
        if not tower or name != (LLAMA_CPP if model.format == "gguf" else TRANSFORMERS):
            raise RequestError(
                f"the peer is {LLAMA_CPP} for a GGUF model, and {TRANSFORMERS} for a folder", "peer"
            )
        return cls(name, str(model.path), str(tower.path), threads)


def settings_of(given: str) -> list[str]:
    """Those to try, unless one is fixed as in llama-cpp-python,fa=1."""
    name, _, fixed = given.partition(",")
    if fixed not in ("", *_SETTINGS[name]):
        raise RequestError(f"{name} takes {' or '.join(_SETTINGS[name])}, not {fixed}", "peer")
    return [fixed] if fixed else [*_SETTINGS[name]]


def first_token(peer: Peer, setting: str, data: bytes, question: str) -> tuple[float, int]:
    ask = (_llama_cpp if peer.name == LLAMA_CPP else _transformers)(peer, setting.split("=")[1])
    started = time.perf_counter()
    tokens = ask(data, question)
    return time.perf_counter() - started, tokens


@cache
def _llama_cpp(peer: Peer, flash_attention: str) -> Ask:
    tower = import_module("llama_cpp.llama_chat_format").MTMDChatHandler(peer.tower, verbose=False)
    model = open_llama(
        peer.model, peer.threads, chat_handler=tower, n_ctx=2048, flash_attn=flash_attention == "1"
    )
    model.create_chat_completion([{"role": "user", "content": "Hi"}], max_tokens=1)  # loads both

    def ask(data: bytes, question: str) -> int:
        url = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, _text(question)]
        reply = model.create_chat_completion([{"role": "user", "content": parts}], max_tokens=1)
        return int(reply["usage"]["prompt_tokens"])

    return ask


@cache
def _transformers(peer: Peer, dtype: str) -> Ask:
    import_module("torch").set_num_threads(peer.threads)
    transformers = import_module("transformers")
    processor = transformers.AutoProcessor.from_pretrained(peer.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(peer.model, dtype=dtype)

    def ask(data: bytes, question: str) -> int:
        messages = [{"role": "user", "content": [{"type": "image"}, _text(question)]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(data))], return_tensors="pt")
        model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
        return int(inputs["input_ids"].shape[1])

    return ask


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
