"""A `llama-bench` program as a peer: llama.cpp's or ik_llama.cpp's. Each run starts it anew."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from forwardpass.bench.contender import Setting, Work, combinations
from forwardpass.errors import ForwardPassError

SWITCHES = {"fa": (1, 0), "rtr": (1, 0)}  # flash attention; ik_llama.cpp's run-time repacking


class LlamaBench:
    def __init__(self, name: str, program: str, model: Path, threads: int, fixed: Setting) -> None:
        self.name = name
        self._command = [program, "-m", str(model), "-t", str(threads), "-ngl", "0", "-o", "json"]
        self._small = model.stat().st_size < 700e6
        asked = subprocess.run([program, "--help"], capture_output=True, text=True)
        self._flags = (asked.stdout + asked.stderr).replace(",", " ").split()
        if "--n-prompt" not in self._flags:
            raise ForwardPassError(f"{program} is not a llama-bench: its --help has no --n-prompt")
        offered = {s: values for s, values in SWITCHES.items() if f"-{s}" in self._flags}
        self.settings = combinations(offered, fixed, program)

    def rates(self, setting: Setting, works: Sequence[Work]) -> list[float]:
        # Prefills and decodes from an empty cache can share a start.
        plain = [work for work in works if not (work.prompt and work.decoded)]
        batches = [plain, *([work] for work in works if work not in plain)]
        rates: dict[Work, float] = {}
        for batch in filter(None, batches):
            rates |= self._run(setting, batch)
        return [rates[work] for work in works]

    def _run(self, setting: Setting, works: list[Work]) -> dict[Work, float]:
        # Its first prefill also pages its buffers in. That shows in a short one: take the second.
        short = self._small and any(not work.decoded and work.prompt <= 1024 for work in works)
        command = [*self._command, *self._tests(works), "-r", "2" if short else "1"]
        for switch, value in setting.items():
            command += [f"-{switch}", str(value)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        try:
            seconds = {
                test["n_gen"]: test["samples_ns"][-1] / 1e9 for test in json.loads(done.stdout)
            }
            return {work: (work.decoded or work.prompt) / seconds[work.decoded] for work in works}
        except (ValueError, LookupError):
            cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            raise ForwardPassError(f"{' '.join(command)} failed: {cause}") from None

    def _tests(self, works: list[Work]) -> list[str]:
        prompt, decoded = max(w.prompt for w in works), max(w.decoded for w in works)
        if Work(prompt, decoded) not in works or not (prompt and decoded):
            return ["-p", str(prompt), "-n", str(decoded)]
        if "-gp" in self._flags:
            return ["-p", "0", "-n", "0", "-gp", f"{prompt},{decoded}"]
        return ["-p", "0", "-n", str(decoded), "-d", str(prompt)]

    def close(self) -> None:
        pass
