"""What the arm64 Python runs: every kernel case, on the instruction set that it picks by itself.

python tests/arm_guest.py RESULTS.npz
"""

import sys

import numpy as np
from kernel_cases import CASES, Trial

from forwardpass.jit.isa import host_isa

SEEDS = range(2)


def run_cases(isa):
    return {
        f"{name}/{seed}": Trial(make_case, seed).run(isa=isa, threads=1 + seed)
        for name, make_case in CASES.items()
        for seed in SEEDS
    }


if __name__ == "__main__":
    np.savez(sys.argv[1], **run_cases(host_isa()))
