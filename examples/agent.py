"""An agent that looks up the stock in a warehouse before it answers.

python examples/agent.py [MODEL]
"""

import json
import sys

import forwardpass as fp

STOCK = {"apples": 412, "pears": 0, "plums": 37}
MAX_ROUNDS = 3


def get_stock(product: str) -> dict:
    return {"product": product, "in_stock": STOCK[product]}


FUNCTIONS = {"get_stock": get_stock}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_stock",
            "description": "Gives how many of a product are in the warehouse.",
            "strict": True,  # the arguments always fit the schema
            "parameters": {
                "type": "object",
                "properties": {"product": {"type": "string", "enum": list(STOCK)}},
                "required": ["product"],
                "additionalProperties": False,
            },
        },
    }
]


def answer(llm: fp.LLM, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    # It must look something up first, and may not go on doing so for ever.
    for tool_choice in ["required", *["auto"] * (MAX_ROUNDS - 2), "none"]:
        reply = llm.chat(
            messages,
            tools=TOOLS,
            tool_choice=tool_choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=100,
        )
        if not reply.tool_calls:
            break
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = json.dumps(FUNCTIONS[call.name](**call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.text


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    with fp.LLM(model) as llm:
        print(answer(llm, "How many plums do we have?"))
