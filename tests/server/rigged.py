"""`forwardpass`, with an engine that a test can hold still or break.

The first argument is a file that says `run`, `hold`, `break`, or `once` for one step.
"""

import sys
import time
from pathlib import Path

from forwardpass.cli.main import main
from forwardpass.engine.stepper import Stepper
from forwardpass.server import replies


def step(self, run=Stepper.step):
    order = orders.read_text()
    if order == "break":
        raise RuntimeError("rigged to break")
    if order == "run":
        return run(self)
    if order == "once" and run(self):
        orders.write_text("hold")
    time.sleep(0.005)
    return False


if __name__ == "__main__":
    orders = Path(sys.argv.pop(1))
    Stepper.step = step
    replies.KEEP_ALIVE = 0.05
    main()
