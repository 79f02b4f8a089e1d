"""The parameters that all the APIs take, and what they mean as a `Request`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from forwardpass.errors import RequestError
from forwardpass.sampling.settings import Sampling
from forwardpass.server.errors import Json
from forwardpass.server.protocols.fields import SMALL, Fields, Limit, Many, Schema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_BUDGETS: Mapping[str, int] = {"minimal": 256, "low": 1024, "medium": 4096}
NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Options(Fields):
    model: str = ""
    stream: bool = False

    # As llama.cpp and Ollama spell them.
    n_predict: Limit | None = Field(
        None, validation_alias=AliasChoices("n_predict", "num_predict", "max_new_tokens")
    )
    num_ctx: int = 0
    repeat_last_n: int = Field(-1, ge=-1, lt=2**31)

    # Those of `Sampling`, which checks their ranges.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    reasoning_budget: int | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool = False
    json_schema: Schema | None = None
    regex: Annotated[str, SMALL] | None = None
    grammar: Annotated[str, SMALL] | None = None
    choices: Annotated[Many[str], SMALL] | None = None

    def sampling(self, **more: Any) -> Sampling:
        """`more` holds the fields that each API spells in its own way."""
        values = {name: getattr(self, name) for name in Options.model_fields.keys() - _NOT_SAMPLING}
        values["logit_bias"] = self.logit_bias and _by_token_id(self.logit_bias)
        limits = [n for n in (more.get("max_tokens"), self.n_predict) if n not in (None, -1)]
        more["max_tokens"] = min(limits, default=None)
        if self.repeat_last_n == 0:  # it looks back at no token
            values |= NO_PENALTIES
        for name, value in more.items():
            if values.get(name) is None:
                values[name] = value
            elif value is not None and name != "reasoning_budget":  # a number outranks an effort
                raise RequestError(f"{name} is given in two ways: give one", name)
        for name, meaning in _MINUS_ONE.items():
            if values.get(name) == -1:
                values[name] = meaning
        return Sampling(**values)

    @property
    def penalty_window(self) -> int | None:
        return self.repeat_last_n if self.repeat_last_n > 0 else None

    def check(self, context: int) -> None:
        if self.num_ctx > context:
            message = f"num_ctx is over the context of {context}: lower it, or raise --context"
            raise RequestError(message, "num_ctx")


_NOT_SAMPLING = {"model", "stream", "n_predict", "num_ctx", "repeat_last_n"}
_MINUS_ONE = {"seed": None, "reasoning_budget": None, "top_k": 0}


def _by_token_id(bias: dict[str, float]) -> dict[int, float]:
    if not all(key.isdecimal() and len(key) < 10 for key in bias):
        raise RequestError("the keys of logit_bias must be token ids", "logit_bias")
    return {int(key): value for key, value in bias.items()}


class ChatOptions(Options):
    chat_template_kwargs: dict[str, Any] = {}
    think: bool | Effort | None = Field(
        None, validation_alias=AliasChoices("think", "enable_thinking")
    )

    def effort(self, own: Effort | None) -> Effort | None:
        """`own` is what the API's own field says. `think` outranks it."""
        if self.think is False:
            return "none"
        return self.think if isinstance(self.think, str) else own

    def reasoning_fields(self, effort: Effort | None, thinking: bool | None = None) -> Json:
        """The `Request` fields for an effort. Its budget is in `REASONING_BUDGETS`."""
        variables = dict(self.chat_template_kwargs)
        if effort or self.think:
            thinking = effort != "none"
        if effort and thinking:
            variables.setdefault("reasoning_effort", effort)
        thinking = variables.pop("enable_thinking", thinking)
        return {"thinking": thinking, "template_variables": variables or None}
