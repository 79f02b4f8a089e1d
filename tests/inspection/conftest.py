import pytest
import tiny

import forwardpass as fp


@pytest.fixture(scope="package")
def llm():
    with fp.LLM(tiny.path(), threads=1, context=1024) as llm:
        yield llm
