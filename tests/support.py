"""Where the tests find data that is not part of the project."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def unavailable(reason):
    """Skips the test, except in CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        skip = pytest.skip if os.environ.get("GITHUB_ACTIONS") else unavailable  # it has no copy
        skip(f"the conformance data ../shared/{'/'.join(parts)} is absent")
    return path
