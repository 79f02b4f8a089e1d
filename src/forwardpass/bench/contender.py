"""What is timed, and what an engine must offer to be timed at it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from forwardpass.errors import RequestError

Setting = Mapping[str, int]  # a peer's switches, such as {"fa": 1}


@dataclass(frozen=True)
class Work:
    """A prefill of `prompt` tokens is timed, or if there are any, the `decoded` tokens after it."""

    prompt: int
    decoded: int = 0

    @property
    def name(self) -> str:
        if not self.decoded:
            return f"prefill {self.prompt}"
        return f"decode {self.decoded}" + (f" after {self.prompt}" if self.prompt else "")

    def shortened(self, share: float) -> "Work":
        def part(tokens: int, least: int) -> int:
            return min(tokens, max(least, round(tokens * share)))

        return replace(self, prompt=part(self.prompt, 64), decoded=part(self.decoded, 8))


class Contender(Protocol):
    name: str

    @property
    def settings(self) -> Sequence[Setting]:
        """Those to choose the fastest from."""

    def rates(self, setting: Setting, works: Sequence[Work]) -> list[float]:
        """Tokens per second, from one run of each work."""

    def close(self) -> None: ...


def in_passes(works: Sequence[Work], run: Callable[[int, int], tuple[float, float]]) -> list[float]:
    """Each work's rate. `run(prompt, decoded)` times a prefill and the decode after it."""
    passes = {w.prompt: max(v.decoded for v in works if v.prompt == w.prompt) for w in works}
    timed = {prompt: run(prompt, decoded) for prompt, decoded in passes.items()}
    return [timed[work.prompt][bool(work.decoded)] for work in works]


def describe(setting: Setting) -> str:
    return ",".join(f"{switch}={value}" for switch, value in setting.items())


def combinations(switches: Mapping[str, Sequence[int]], fixed: Setting, peer: str) -> list[Setting]:
    """Every setting of the switches that are not fixed."""
    for switch in fixed.keys() - switches.keys():
        raise RequestError(f"{peer} has no switch {switch}: it has {', '.join(switches)}", "peer")
    values = [[fixed[switch]] if switch in fixed else switches[switch] for switch in switches]
    return [dict(zip(switches, chosen, strict=True)) for chosen in itertools.product(*values)]
