"""Other engines that embed, each used as its makers advise."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.bench.llama_cpp_python import open_llama
from forwardpass.checkpoint.open import open_checkpoint
from forwardpass.errors import RequestError

Embed = Callable[[Sequence[str]], Floats]
Batched = Callable[[int, Sequence[str]], Floats]  # with a batch size


def batch_sizes(peer: str) -> Sequence[int]:
    """Those to try: in texts, or for llama.cpp, which pads nothing, in tokens."""
    if peer != "sentence-transformers" and not peer.endswith((".onnx", ".gguf")):
        message = "a peer that embeds is sentence-transformers, a .onnx file or a .gguf file"
        raise RequestError(f"{message}, not {peer}", "peer")
    return (256, 512) if peer.endswith(".gguf") else (1, 4, 8, 32)


@cache
def open_peer(peer: str, model: str, threads: int) -> Batched:
    if peer.endswith(".gguf"):
        return _llama_cpp(peer, threads)
    if peer.endswith(".onnx"):
        return _onnx_runtime(peer, model, threads)
    return _sentence_transformers(model, threads)


def _sentence_transformers(model: str, threads: int) -> Batched:
    import_module("torch").set_num_threads(threads)
    loaded = import_module("sentence_transformers").SentenceTransformer(model, device="cpu")
    return lambda size, texts: loaded.encode(texts, batch_size=size)


def _onnx_runtime(path: str, model: str, threads: int) -> Batched:
    """With `model`'s tokenizer and mean pooling. Texts are sorted, so that little is padding."""
    import tokenizers

    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(str(open_checkpoint(model).path / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(size: int, texts: Sequence[str]) -> Floats:
        rows = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(row) for row in rows]), []
        for start in range(0, len(rows), size):
            batch = [rows[i] for i in order[start : start + size]]
            mask = np.arange(len(batch[-1])) < np.array([[len(row)] for row in batch])
            ids, types = np.zeros((2, *mask.shape), np.int64)
            ids[mask] = np.concatenate(batch)
            given = {"input_ids": ids, "attention_mask": types + mask, "token_type_ids": types}
            hidden = session.run(None, {i.name: given[i.name] for i in session.get_inputs()})[0]
            vectors.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
        return np.asarray(np.concatenate(vectors)[np.argsort(order)])

    return embed


def _llama_cpp(path: str, threads: int) -> Batched:
    @cache
    def loaded(size: int) -> Embed:
        model = open_llama(path, threads, embedding=True, n_ctx=size, n_batch=size, n_ubatch=size)
        return lambda texts: np.array(model.embed(list(texts)), np.float32)

    return lambda size, texts: loaded(size)(texts)
