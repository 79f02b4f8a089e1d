"""Turns free text into a Pydantic object.

python examples/extract.py [MODEL]
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import forwardpass as fp

TEXT = "Ada Lovelace, a mathematician from London, died in 1852 at the age of 36."


class Person(BaseModel):
    name: str = Field(max_length=40)
    city: str = Field(max_length=40)
    age: int = Field(ge=0, le=130)
    field: Literal["art", "mathematics", "politics", "sport"]


def extract(llm: fp.LLM, text: str) -> Person:
    # The schema limits what the model may write, but the model doesn't see it: name the fields.
    prompt = f"{text}\n\nGive the person's name, city, age and field as JSON."
    return llm.chat(prompt, json_schema=Person, temperature=0).parsed


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
    with fp.LLM(model) as llm:
        print(repr(extract(llm, TEXT)))
