"""32 clients send 1,000 mixed requests, and drop a fifth of them."""

import contextlib
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

from server_cases import FUNCTION, NO_THINKING

# What may differ between two runs of one request: ids, times, and what the cache held.
VARYING = re.compile(
    r'"(id|item_id|call_id)":"[^"]*"|"(created|created_at|cached_tokens|(cache_read_)?input_tokens)":\d+'
    r"|: keep-alive\n\n"
)


def mixed_request(seed):
    generator = random.Random(seed)
    text = "a shared start " * generator.randrange(8) + str(seed)
    limit = generator.randrange(1, 16)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    tools = {"tools": [{"function": FUNCTION}], "tool_choice": "required", "max_tokens": 50}
    path, body = generator.choice(
        [
            ("chat/completions", chat | {"n": 2}),
            ("chat/completions", chat | {"top_logprobs": 2, "reasoning_effort": "low"}),
            ("chat/completions", chat | tools | NO_THINKING),
            ("completions", {"prompt": text, "max_tokens": limit, "echo": True, "logprobs": 1}),
            ("completions", {"prompt": text, "regex": "[a-z]{5} [0-9]{3}"}),
            ("responses", {"input": text, "max_output_tokens": limit}),
            ("messages", chat),
        ]
    )
    return f"/v1/{path}", body | {"seed": seed, "stream": generator.random() < 0.5}


def test_answers_in_a_crowd_equal_those_given_alone(server):
    def ask(path, body):
        reply = server.send(path, body)
        assert reply.status == 200, reply.text
        events = VARYING.sub("", reply.text).split("\n\n")
        return sorted(events, key=lambda event: '[{"index":1' in event)  # choices may interleave

    def drop(path, body, pause):
        limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
        with contextlib.closing(
            server.begin(path, body | {limit: 1500, "ignore_eos": True})
        ) as call:
            if body["stream"]:
                call.getresponse().readline()
            time.sleep(pause)

    def take_turn(number):
        kind = number * 7 % len(requests)
        if number % 5 == 0:
            drop(*requests[kind], pause=number % 11 / 200)
        else:
            assert ask(*requests[kind]) == alone[kind]

    requests = [mixed_request(seed) for seed in range(101)]
    alone = [ask(*request) for request in requests]
    left = server.metric("requests_total", status="499")
    with ThreadPoolExecutor(32) as clients:
        list(clients.map(take_turn, range(1000)))

    server.wait_until_idle()
    assert server.metric("requests_total", status="499") - left > 100  # some end before the drop
    assert server.metric("requests_total", status="500") == 0
    assert "Traceback" not in server.log.read_text()
    assert server.send("/v1/completions", {"prompt": ["a"] * 256, "max_tokens": 0}).status == 200
