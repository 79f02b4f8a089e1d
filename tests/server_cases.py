"""Requests that make a model with random weights give a known answer."""

HELLO = [{"role": "user", "content": "Hello"}]

# Only one object fits, so a forced call has known arguments.
ARGUMENTS = {"city": "Zürich", "days": 3}
SCHEMA = {
    "type": "object",
    "properties": {name: {"const": value} for name, value in ARGUMENTS.items()},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA}


NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def saying(text):
    """Extra fields for the body."""
    return {"choices": [text], **NO_THINKING}


# Reasoning of nothing but this letter, until its budget ends it.
MUSING = {"logit_bias": {str(ord("m")): 100}, "reasoning_budget": 5, "chat_template_kwargs": {}}
