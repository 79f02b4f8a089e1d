"""The attention weights, for traces. The kernel never forms them, so they are worked out on the
side, from the same queries and the keys as they lie in the cache.
"""

import numpy as np

from forwardpass.arrays import Floats
from forwardpass.backends.cpu.batch import Batch
from forwardpass.backends.cpu.kernels.pages import read_keys
from forwardpass.backends.cpu.state import LayerPages
from forwardpass.backends.graph import Node
from forwardpass.backends.step import PAGE_SIZE, KVType
from forwardpass.jit.isa import Isa


def attention_weights(
    node: Node, layer: LayerPages, batch: Batch, kv: KVType, isa: Isa, queries: Floats
) -> Floats:
    """[rows, heads, last position + 1]."""
    memory = node.inputs[1]
    size, kv_heads = memory.head_size, memory.width // memory.head_size
    read = read_keys.compile(isa, head_size=size, kv=kv)
    positions, tables = batch.positions[: len(queries)], batch.table_starts[: len(queries)]
    weights = np.zeros((len(queries), node.width, positions.max() + 1), np.float32)
    for table in np.unique(tables):  # one sequence at a time
        rows = np.flatnonzero(tables == table)
        length = positions[rows[-1]] + 1
        keys = np.empty((kv_heads, size, length + PAGE_SIZE), np.float32)
        for start in range(0, length, PAGE_SIZE):
            page = layer.pages[batch.page_tables[layer.pool][table + start // PAGE_SIZE]]
            read(keys[..., start:], keys.strides[1], page, kv_heads)
        grouped = queries[rows].reshape(len(rows), kv_heads, -1, size).transpose(1, 2, 0, 3)
        with np.errstate(all="ignore"):  # a page behind the window may hold anything
            scores = np.einsum("hgrd,hdp->hgrp", grouped, keys[..., :length])
            ages = positions[rows, None] - np.arange(length)
            shares = _softmax(node, scores.reshape(node.width, len(rows), length), ages)
        weights[rows, :, :length] = shares.transpose(1, 0, 2)
    return weights


def _softmax(node: Node, scores: Floats, ages: np.ndarray) -> Floats:
    """`scores` is [heads, rows, positions]."""
    settings, window = node.settings, node.inputs[1].settings["window"]
    scores *= settings["scale"]
    if cap := settings["softcap"]:
        scores = cap * np.tanh(scores / cap)
    scores[:, (ages < 0) | (ages >= (window or np.inf))] = -np.inf
    sinks = settings["weight"].floats()[:, None, None] if settings["weight"] else -np.inf
    highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    shares: Floats = np.exp(scores - highest)
    shares /= shares.sum(axis=-1, keepdims=True) + np.exp(sinks - highest)
    return shares
