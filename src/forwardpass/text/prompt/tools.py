"""The tools that a request offers: checks them, and shows them as the template needs."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from forwardpass.errors import RequestError
from forwardpass.text.prompt.adapt import tools_as_text
from forwardpass.text.prompt.messages import Message, plain_data
from forwardpass.text.prompt.schemas import for_gemma, for_harmony
from forwardpass.text.reply.dialects.dialect import Dialect
from forwardpass.text.reply.dialects.gemma4 import Gemma4
from forwardpass.text.reply.dialects.harmony import Harmony
from forwardpass.text.reply.dialects.hermes import Generic
from forwardpass.text.reply.dialects.sections import DeepSeek
from forwardpass.text.reply.offer import NAME, Offer, Schema, Tool

# For templates that know no tools. SmolLM2 was trained on this form, and other chat models pick it
# up from the example.
_INSTRUCTIONS = """\
You are an expert in composing functions. Call one or more of them when the question needs it.

You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in exactly this format and with no other text:
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>

Once you have the results, or if no tool is needed, answer in plain words."""

# Without this, small models often just repeat their call.
_AFTER_RESULTS = "\n\nIf that is enough, tell me the answer in your own words."
# A schema forbids those words, and a model that is asked for them takes the way left open: a call.
_AFTER_RESULTS_JSON = (
    "\n\nIf that is enough, call no more tools: reply with only the answer, as JSON."
)

_PARAMETERS = ("parameters", "inputSchema", "input_schema")  # OpenAI's, MCP's and Anthropic's name


def read_offer(tools: object, choice: object, parallel: bool) -> Offer:
    given = plain_data([] if tools is None else tools, "tools")
    if not isinstance(given, list):
        raise RequestError("tools must be a list", "tools")
    offered = tuple(_read_tool(tool, f"tools[{n}]") for n, tool in enumerate(given))
    names = [tool.name for tool in offered]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RequestError(f"two tools are named {repeated[0]}", "tools")
    match plain_data(choice, "tool_choice"):
        case None | "auto":
            return Offer(offered, parallel=parallel)
        case "none":
            return Offer()
        case "required" if offered:
            return Offer(offered, required=True, parallel=parallel)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            only = tuple(_allowed_name(tool, names) for tool in allowed)
            if only:
                return Offer(offered, required=mode == "required", only=only, parallel=parallel)
            if mode == "auto":
                return Offer()
        case {"function": {"name": name}} | {"name": name} | name if name in names:
            return Offer(offered, required=True, only=(name,), parallel=False)
    if not offered:
        raise RequestError(f"tool_choice {choice!r:.80} needs tools", "tool_choice")
    known = ", ".join(["auto", "none", "required", *names])
    raise RequestError(f"tool_choice {choice!r:.80} is not one of: {known}", "tool_choice")


def _allowed_name(tool: Any, names: list[str]) -> str:
    match tool:
        case {"function": {"name": name}} | {"name": name} | name if name in names:
            return str(name)
    raise RequestError(f"tool_choice allows {tool!r:.80}, which is not in tools", "tool_choice")


def _read_tool(given: Any, where: str) -> Tool:
    if not isinstance(given, dict) or given.get("type", "function") != "function":
        raise RequestError(f"{where} must be a tool of type function", "tools")
    function = given.get("function", {key: given[key] for key in given if key != "type"})
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise RequestError(f"{where} needs a name of letters, digits and _ . : / -", "tools")
    function = {key: value for key, value in function.items() if value is not None}
    if len(given_as := [key for key in function if key in _PARAMETERS]) > 1:
        raise RequestError(f"{where} has both {given_as[0]} and {given_as[1]}: give one", "tools")
    function = {"parameters" if key in given_as else key: value for key, value in function.items()}
    match parameters := {"type": "object", **_object(function, "parameters", where)}:
        case {"type": "object"} if isinstance(parameters.get("required", []), list):
            _object(parameters, "properties", where)
        case _:
            raise RequestError(f"the parameters of {where} must be an object's schema", "tools")
    spec = {"type": "function", "function": function}
    parameters = _object(given, "held_to", where) or parameters  # enforced, but not shown
    return Tool(name, parameters, bool(function.get("strict")), spec)


def _object(holder: dict[str, Any], key: str, where: str) -> dict[str, Any]:
    if not isinstance(value := holder.get(key, {}), dict):
        raise RequestError(f"the {key} of {where} must be a JSON object", "tools")
    return value


def present_tools(
    dialect: Dialect, messages: list[Message], tools: list[dict[str, Any]], json_answer: bool
) -> tuple[list[Message], list[dict[str, Any]]]:
    """The messages and tools for the template. With `json_answer`, a schema holds the answer."""
    match dialect:
        case Generic():
            note = _AFTER_RESULTS_JSON if json_answer else _AFTER_RESULTS
            messages = tools_as_text(messages, dialect.write_calls, note)
            instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
            return _with_instructions(messages, instructions) if tools else messages, []
        case DeepSeek() if tools:
            return _with_instructions(messages, dialect.instructions(tools)), []
        case Gemma4():
            return _open_turn_as_reasoning(messages), [_rewritten(t, for_gemma) for t in tools]
        case Harmony():  # its template fails on a tool with no description
            tools = [{**t, "function": {"description": "", **t["function"]}} for t in tools]
            tools = [_rewritten(tool, for_harmony) for tool in tools]
    return messages, tools


def _rewritten(tool: dict[str, Any], rewrite: Callable[[Schema], Schema]) -> dict[str, Any]:
    function = tool["function"]
    if "parameters" not in function:
        return tool
    return {**tool, "function": {**function, "parameters": rewrite(function["parameters"])}}


def _with_instructions(messages: list[Message], instructions: str) -> list[Message]:
    if messages[0]["role"] == "system":
        instructions = f"{messages[0]['content']}\n\n{instructions}"
        messages = messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def _open_turn_as_reasoning(messages: list[Message]) -> list[Message]:
    """Gemma 4's template prints a call's text after its results and ends the turn there, with no
    prompt for a reply. So while the turn goes on, that text is shown as reasoning.
    """
    messages = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] != "tool" and "tool_calls" not in message:
            break
        if "tool_calls" in message and message["content"]:
            thought = f"{message.get('reasoning_content', '')}\n\n{message['content']}".strip()
            messages[index] = {**message, "content": "", "reasoning": thought}
    return messages
