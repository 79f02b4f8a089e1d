"""Makes the shared blocks from GGUF's settings and tensor names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from forwardpass.backends.ops import Activation
from forwardpass.checkpoint.tensor import Tensor
from forwardpass.models.blocks.attention import Attention
from forwardpass.models.blocks.basic import Block, Embedding, Linear, Norm, Positional, Step
from forwardpass.models.blocks.feed_forward import Experts, FeedForward, Gating, swiglu
from forwardpass.models.loading.adapters.fitting import HEAD, Adapters
from forwardpass.models.loading.settings import MAX_CONTEXT, MAX_LAYERS, Settings
from forwardpass.models.loading.shelf import Shape
from forwardpass.models.loading.weights import Order, Weights
from forwardpass.models.model import Config, GGUFForm, Layer, Model, Sublayer

MAX_HEAD_SIZE = 1 << 12
SLIDING_PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Loader:
    """A view of the whole model or, from `layers`, of one layer's settings and tensors."""

    settings: Settings
    weights: Weights
    gguf: GGUFForm
    context: int | None  # as the user asked
    adapters: Adapters = field(default_factory=Adapters)
    index: int = -1  # of the layer
    slides: bool = False  # whether the layer's attention is local, if the model has a window

    def layers(self) -> Iterator[Loader]:
        for index in range(self.layer_count):
            settings = self.settings.at(index)
            if isinstance(self.settings.values.get(SLIDING_PATTERN), list):
                slides = settings.flag(SLIDING_PATTERN)
            else:  # a period, whose last layer sees everything
                period = settings.count(SLIDING_PATTERN, 0, low=0)
                slides = period == 0 or (index + 1) % period != 0
            yield replace(self, settings=settings, index=index, slides=slides)

    def assuming(self, defaults: dict[str, object]) -> Loader:
        """With the settings that a family's files leave unsaid."""
        return replace(self, settings=self.settings.over(defaults))

    def overriding(self, values: dict[str, object]) -> Loader:
        return replace(self, settings=self.settings.overriding(values))

    @property
    def layer_count(self) -> int:
        """Without the layers at the end that only predict further tokens."""
        blocks = self.settings.count("block_count", high=MAX_LAYERS)
        return blocks - self.settings.count("nextn_predict_layers", 0, low=0, high=blocks - 1)

    @property
    def width(self) -> int:
        return self.settings.count("embedding_length")

    @property
    def vocab_size(self) -> int:
        if "vocab_size" in self.settings:
            return self.settings.count("vocab_size")
        return self.weights.stored_rows("token_embd.weight")

    @property
    def heads(self) -> int:
        return self.settings.count("attention.head_count")

    @property
    def kv_heads(self) -> int:
        count = self.settings.count("attention.head_count_kv", self.heads)
        if self.heads % count:
            raise self.settings.invalid(
                "attention.head_count_kv", f"a divisor of the {self.heads} heads"
            )
        return count

    @property
    def head_size(self) -> int:
        key = self.settings.first_of(["attention.key_length", "attention.value_length"])
        usual = None if key in self.settings else self.width // self.heads
        size = self.settings.count(key, usual, high=MAX_HEAD_SIZE)
        self.settings.require({"attention.value_length": size})
        return size

    @property
    def eps(self) -> float:
        keys = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"]
        return self.settings.number(self.settings.first_of(keys))

    @property
    def max_context(self) -> int:
        return self.settings.count("context_length", high=MAX_CONTEXT)

    @property
    def unstretched_context(self) -> int:
        """The context before RoPE was scaled."""
        key = "rope.scaling.original_context_length"
        return self.settings.count(key, self.max_context, high=MAX_CONTEXT)

    @property
    def window(self) -> int | None:
        window = self.settings.count("attention.sliding_window", 0, low=0, high=MAX_CONTEXT)
        hides_anything = 0 < window < max(self.max_context, self.context or 0)
        return window if hides_anything and self.slides else None

    def full_name(self, name: str) -> str:
        return name if self.index < 0 else f"blk.{self.index}.{name}"

    def has(self, name: str) -> bool:
        return self.weights.has(self.full_name(name))

    def tensor(self, name: str, shape: Shape, order: Order | None = None) -> Tensor:
        name = self.full_name(name)
        return self.adapters.vector(name, self.weights.take(name, shape, order), order)

    def optional(self, name: str, shape: Shape, order: Order | None = None) -> Tensor | None:
        is_there = self.weights.has_in_all(self.full_name(name))
        return self.tensor(name, shape, order) if is_there else None

    def factor(self, name: str, stack: Shape) -> Tensor | None:
        """What multiplies a whole NVFP4 matrix, or each expert's."""
        name = f"{name}.scale"
        # Gemma 4 has learned scales of these names, which its family has taken by now.
        if not self.has(name) or self.full_name(name) in self.weights.in_gguf_form:
            return None
        return replace(self.tensor(name, stack or (1,)), shape=(*stack, 1)).map(np.asarray)

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self.tensor(f"{name}.weight", (size or self.width,)), self.eps)

    def linear(
        self, name: str, shape: Shape, order: Order | None = None, biased: bool = False
    ) -> Linear:
        """`shape` is [outputs, inputs], after the experts if it has any."""
        read_bias = self.tensor if biased else self.optional
        matrix = self.full_name(f"{name}.weight")
        base = Linear(
            self.weights.take(matrix, shape, order),
            read_bias(f"{name}.bias", shape[:-1], order),
            factor=self.factor(name, shape[:-2]),
            input_factors=self.optional(f"{name}.input_factors", shape[-1:]),
        )
        if matrix == HEAD:
            return self.adapters.head(base)
        return self.adapters.linear(matrix, base, order)

    def embedding(
        self, name: str = "token_embd", width: int | None = None, scale: float = 1.0
    ) -> Embedding:
        name, shape = f"{name}.weight", (self.vocab_size, width or self.width)
        return self.adapters.embedding(name, Embedding(self.weights.take(name, shape), scale=scale))

    def projections(self, order: Order | None = None, biased: bool = False) -> list[Linear]:
        """To queries, keys and values, stored apart or as one. `order` is for the first two."""
        sizes = [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]
        if self.has("attn_qkv.weight") and order is None:
            return self.linear("attn_qkv", (sum(sizes), self.width), biased=biased).split(*sizes)
        parts = zip("qkv", sizes, (order, order, None), strict=True)
        return [self.linear(f"attn_{p}", (size, self.width), o, biased) for p, size, o in parts]

    def attention(
        self,
        rope: Positional | None,
        projections: Sequence[Linear | None] = (),
        *,
        norms: bool = False,
        biased: bool = False,
    ) -> Attention:
        """`norms` are of each head's query and key; `biased` is of the output."""
        query, key, value = projections or self.projections()
        assert query
        size = self.head_size
        return Attention(
            query,
            key,
            value,
            self.linear("attn_output", (self.width, self.heads * size), biased=biased),
            size,
            self.settings.optional_number("attention.scale") or size**-0.5,
            rope,
            self.window,
            query_norm=self.norm("attn_q_norm", size) if norms else None,
            key_norm=self.norm("attn_k_norm", size) if norms and key else None,
            softcap=self.settings.optional_number("attn_logit_softcapping"),
        )

    def feed_forward(
        self,
        gating: Gating = swiglu,
        *,
        size: int | None = None,
        suffix: str = "",
        stack: Shape = (),
        biased: bool = False,
    ) -> FeedForward:
        size, width = size or self.settings.count("feed_forward_length"), self.width

        def linear(part: str, outputs: int, inputs: int) -> Linear:
            return self.linear(f"ffn_{part}{suffix}", (*stack, outputs, inputs), biased=biased)

        if self.has(f"ffn_gate_up{suffix}.weight"):
            gate, up = linear("gate_up", 2 * size, width).split(size, size)
        else:
            gate, up = linear("gate", size, width), linear("up", size, width)
        return FeedForward(gate, up, linear("down", width, size), gating)

    def ungated(
        self, activation: Activation, shape: Shape = (), suffix: str = "", biased: bool = False
    ) -> FeedForward:
        """A feed-forward network with no gate. `shape` is that of its up projection."""
        shape = shape or (self.settings.count("feed_forward_length"), self.width)
        up = self.linear(f"ffn_up{suffix}", shape, biased=biased)
        down = self.linear(f"ffn_down{suffix}", (*shape[:-2], shape[-1], shape[-2]), biased=biased)
        return FeedForward(None, up, down, activation=activation)

    def experts(
        self, gating: Gating = swiglu, biased: bool = False, networks: FeedForward | None = None
    ) -> Experts:
        """`networks` are the experts themselves, where they are not the usual gated ones."""
        settings = self.settings
        count = settings.count("expert_count")
        size = settings.count(
            settings.first_of(["expert_feed_forward_length", "feed_forward_length"])
        )
        return Experts(
            self.linear("ffn_gate_inp", (count, self.width), biased=biased),
            networks
            or self.feed_forward(gating, size=size, suffix="_exps", stack=(count,), biased=biased),
            settings.count("expert_used_count", high=count),
            settings.flag("expert_weights_norm", True),
        )

    @property
    def has_experts(self) -> bool:
        return self.has("ffn_gate_inp.weight") or self.has("ffn_down_exps.weight")

    def dense_or_experts(self) -> Block:
        return self.experts() if self.has_experts else self.feed_forward()

    def layer(self, mixer: Block, feed_forward: Block, second_norm: str = "ffn_norm") -> Layer:
        return Layer(
            Sublayer(self.norm("attn_norm"), mixer), Sublayer(self.norm(second_norm), feed_forward)
        )

    def model(
        self,
        layers: Sequence[Layer],
        embedding: Embedding | None = None,
        final_norm: Step | None = None,
    ) -> Model:
        for index in range(self.layer_count, self.settings.count("block_count")):
            self.weights.discard(f"blk.{index}")
        embedding = embedding or self.embedding()
        rows, width = embedding.table.shape
        if self.has("output.weight"):
            head = self.linear("output", (self.vocab_size, width))
        else:  # tied: a token's logit is how well the result matches the token's embedding
            head = self.adapters.head(Linear(embedding.table))
        context = (
            self.unstretched_context if self.has("rope_factors_long.weight") else self.max_context
        )
        return Model(
            Config(rows, self.width, len(layers), context, self.max_context),
            self.gguf,
            embedding,
            layers,
            final_norm or self.norm("output_norm"),
            head,
            self.settings.optional_number("final_logit_softcapping"),
            self.adapters.absent_tokens(),
        )
