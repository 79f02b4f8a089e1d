import pytest
import tiny

import forwardpass as fp
from forwardpass.jit.isa import host_isa


@pytest.fixture(scope="module", autouse=True)
def float32_inputs():
    """Readings are checked against float32 arithmetic, so no kernel may round to bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        if host_isa().has_bf16_dot:
            patch.setenv("FORWARDPASS_ISA", "avx512")
        yield


@pytest.fixture(scope="module")
def llm():
    with fp.LLM(tiny.path(), threads=1, context=1024) as llm:
        yield llm
