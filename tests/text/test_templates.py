import datetime
import json
import logging
import random

import pytest
from support import downloaded, oracle
from templates import TEMPLATES, source
from text.samples import (
    CHATML,
    assistant,
    chat,
    result,
    system,
    tool,
    user,
    vocabulary,
)

from forwardpass.errors import ForwardPassError, ModelError, RequestError
from forwardpass.text.prompt.adapt import _one_call_each
from forwardpass.text.prompt.chat import ChatFormat
from forwardpass.text.prompt.messages import read_messages
from forwardpass.text.prompt.template import ChatTemplate
from forwardpass.text.tokenizer.load import load_vocabulary

each_origin = pytest.mark.usefixtures("each_origin")

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [
    tool("weather", {"city": {"type": "string", "description": "Où?"}, "days": {"type": "integer"}})
]
CALL = ("a1b2c3d4e", "weather", {"city": "Zürich", "days": 2})
EXCHANGE = [user("Rain?"), assistant("", CALL), result(CALL[0], "Wet.")]
CHATS = {
    "plain": ([user("Hi é<")], None),
    "system": ([system("Be brief."), user("Hi")], None),
    "turns": ([system("Be brief."), user("Hi"), assistant("Hello."), user(" More\n")], None),
    "offer": ([user("Rain?")], TOOLS),
    "result": (EXCHANGE, TOOLS),
    "after": ([system("Be brief."), *EXCHANGE, assistant("Yes."), user("Thanks")], TOOLS),
}
NO_TOOLS = ("smollm3", "deepseek", "gemma2", "phi3")  # these get the generic prompt
# The template would drop the calls, so we write them into the content.
ADAPTED = {("lfm2", "result"), ("lfm2", "after")}


def transformers_render(template, messages, **options):
    render = oracle("transformers.utils.chat_template_utils").render_jinja_template
    return render([messages], chat_template=template, **SPECIAL, **options)[0][0]


@pytest.mark.parametrize("name", TEMPLATES)
@each_origin
def test_templates_match_transformers(name):
    bare = ChatTemplate(source(name), SPECIAL)
    for kind, (messages, tools) in CHATS.items():
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            if name == "gemma2" and kind not in ("plain", "offer"):  # it raises
                continue
            options = {"tools": tools, "add_generation_prompt": True}
            expected = transformers_render(source(name), messages, **options, **variables)
            assert bare.render(messages, **options, variables=variables) == expected
            if (name, kind) not in ADAPTED and not (tools and name in NO_TOOLS):
                prompt = chat(name).prompt(messages, tools=tools, variables=variables)
                assert prompt.text == expected, kind
                assert prompt.token_ids == vocabulary().encode(expected)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("start", ["It is", "It is "])
@each_origin
def test_continuing_matches_transformers(name, start):
    messages = [user("Hi"), assistant(start)]
    prompt = chat(name).prompt(messages)
    assert prompt.text == transformers_render(source(name), messages, continue_final_message=True)


def test_real_model_prompt_has_the_ids_of_transformers():
    tokenizer = oracle("transformers").PreTrainedTokenizerFast
    checkpoint = downloaded()
    messages = [user("\nWhat is 12 + 30?"), assistant(" 42 <b>"), user("Sure? 🙂 ")]
    theirs = tokenizer.from_pretrained(checkpoint.path).apply_chat_template
    prompt = ChatFormat(load_vocabulary(checkpoint)).prompt(messages)
    assert prompt.token_ids == theirs(messages, add_generation_prompt=True)["input_ids"]
    assert prompt.token_ids[: prompt.reply_start] == theirs(messages)["input_ids"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ('{{ {"z": "é<", "a": 1} | tojson }}', '{"z": "é<", "a": 1}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("a{% generation %}{% set x = 1 %}b{% endgeneration %}c{{ x }}", "abc"),
        ("{{ strftime_now('%d %b %Y') }}", "03 Feb 2031"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% for a, b in [(1, 2)] %}{{ loop.length }}{{ '%s-%d' % (a, b) }}{% endfor %}", "11-2"),
        (
            "{{ '{}:{:>3}'.format('a', 1) }}{{ ['a', 'b'] | map('upper') | join(', ') }}",
            "a:  1A, B",
        ),
        ("  {% if true %}\nx\n  {% endif %}\n{{ '-' * 3 ~ 2 ** 3 }}", "x\n---8"),
    ],
)
def test_jinja_features(template, expected):
    assert ChatTemplate(template, {}).render([], date=datetime.date(2031, 2, 3)) == expected


def random_chat(rng):
    """Any order of roles. Returns the messages and the texts that must reach the prompt."""
    texts, messages = [], []

    def text():
        texts.append(f"text{len(texts)}x")
        return texts[-1]

    for role in rng.choices(
        ["system", "developer", "user", "assistant", "calls"], k=rng.randrange(5)
    ):
        if role != "calls":
            messages.append({"role": role, "content": text()})
            continue
        calls = [
            (f"call_{rng.random()}", "weather", json.dumps({"city": text()}))
            for _ in range(rng.randint(1, 2))
        ]
        messages.append(assistant(text() if rng.random() < 0.5 else None, *calls))
        messages += [result(id, text()) for id, _, _ in calls]
    if not messages or messages[-1]["role"] != "tool":
        messages.append(user(text()))
    return messages, texts


@pytest.mark.parametrize("name", TEMPLATES)
@each_origin
def test_every_text_reaches_the_prompt_once(name, caplog):
    rng = random.Random(0)
    for _ in range(40):
        messages, texts = random_chat(rng)
        prompt = chat(name).prompt(messages, tools=rng.choice([None, TOOLS])).text
        assert [prompt.count(text) for text in texts] == [1] * len(texts), messages
        assert "None" not in prompt
        assert '\\"city' not in prompt
    assert not caplog.records


@each_origin
def test_adaptations_are_the_mildest_that_work():
    messages = [{"role": "developer", "content": "D"}, user("A"), user("B")]
    turn = "<|im_start|>{}\n{}<|im_end|>\n".format
    assert (
        chat("qwen3")
        .prompt(messages)
        .text.startswith(turn("system", "D") + turn("user", "A") + turn("user", "B"))
    )
    assert (
        chat("gemma2")
        .prompt(messages)
        .text.startswith("<s><start_of_turn>user\nD\n\nA\n\nB<end_of_turn>")
    )
    late = [user("A"), assistant("B"), system("S"), user("C")]
    assert turn("system", "S") in chat("qwen3").prompt(late).text
    assert turn("user", "S") in chat("qwen3.5").prompt(late).text


def test_generic_prompt_keeps_the_system_message_and_shows_the_exchange():
    text = chat().prompt([system("Be brief."), *EXCHANGE], tools=TOOLS).text
    assert text.startswith("<|im_start|>system\nBe brief.\n\n")
    assert f"<tools>{json.dumps(TOOLS, ensure_ascii=False)}</tools>" in text
    assert 'assistant\n<tool_call>[{"name": "weather", "arguments": {"city": "Zürich"' in text
    assert "user\nTool result: Wet.\n\nIf that is enough" in text


@each_origin
def test_gemma4_turn_stays_open_after_a_call_with_text():
    messages = [user("Rain?"), assistant("Let me look.", CALL), result(CALL[0], "Wet.")]
    assert chat("gemma4").prompt(messages, tools=TOOLS).text.endswith("<tool_response|>")


def test_a_template_that_must_drop_text_says_so(caplog):
    with caplog.at_level(logging.WARNING):
        assert chat("{{ 'fixed' }}").prompt("Hi").text == "fixed"
    assert "leaves out" in caplog.text


@pytest.mark.parametrize("kind", ["control", "added"])
@pytest.mark.parametrize("name", TEMPLATES)
@each_origin
def test_quoted_markers_stay_text(name, kind):
    ours = vocabulary(kind)
    quotes = [t.text for t in ours.added if t.control or t.text in source(name)]

    def prompt(text):
        call = (CALL[0], "weather", {"city": text})
        messages = [
            user(text),
            assistant("", call),
            result(CALL[0], text),
            assistant("Ok"),
            user(text),
        ]
        return chat(name, kind).prompt(messages, tools=[tool("weather", description=text)])

    plain, quoting = prompt("hi"), prompt("".join(quotes))
    assert [id for id in quoting.token_ids if id > 255] == [
        id for id in plain.token_ids if id > 255
    ]
    assert ours.decode(quoting.token_ids) == quoting.text
    assert "".join(quotes) in quoting.text
    assert quoting.format.start == plain.format.start


def test_markers_cannot_be_put_together_from_parts_or_escapes():
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    [end] = vocabulary().encode("<|im_end|>")
    assert chat().prompt([user(parts)]).token_ids.count(end) == 1
    prompt = chat("{{ messages | tojson(ensure_ascii=true) }}").prompt("<|im_end|>")
    assert end not in prompt.token_ids
    assert json.loads(prompt.text) == [user("<|im_end|>")]


@each_origin
def test_system_prompt_may_use_the_reasoning_markers_only():
    ids = chat("ministral").prompt([system("[THINK] [INST]"), user("Hi")]).token_ids
    assert [ids.count(*vocabulary().encode(text)) for text in ("[THINK]", "[INST]")] == [1, 1]


def test_content_parts_are_the_plain_string():
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    assert chat().prompt([user(parts)]).text == chat().prompt("Hello there").text


@pytest.mark.parametrize(
    "printed",
    ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments | tojson"],
)
@pytest.mark.parametrize("arguments", ['{"n":1}', {"n": 1}])
def test_arguments_appear_once_and_unescaped(printed, arguments):
    template = (
        "{# tools #}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        f"<tool_call>{{{{ c.function.name }}}}{{{{ {printed} }}}}{{% endfor %}}{{% endfor %}}"
    )
    messages = [user("Q"), assistant(None, ("1", "f", arguments)), result("1", "R")]
    assert chat(template).prompt(messages).text == 'Q<tool_call>f{"n": 1}R'


@pytest.mark.parametrize(
    ("name", "rest"),
    [("qwen3.5", "<|im_start|>assistant\n<think>\n"), ("phi3", "<|assistant|>\n"), ("nemo", "")],
)
@each_origin
def test_reply_start_is_before_the_generation_prompt(name, rest):
    prompt = chat(name).prompt("Hi")
    assert vocabulary().decode(prompt.token_ids[prompt.reply_start :]) == rest
    later = chat(name).prompt([user("Hi"), assistant("Hello"), user("More")])
    assert later.token_ids[: prompt.reply_start] == prompt.token_ids[: prompt.reply_start]


def test_override_by_file_and_no_template(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ mood }}:{{ messages[0].content }}")
    by_file = ChatFormat(vocabulary(), str(tmp_path / "t.jinja"))
    assert by_file.prompt("Hi", variables={"mood": "glad"}).text == "glad:Hi"
    for missing in ("missing.jinja", "~no-such-user/t.jinja"):
        with pytest.raises(RequestError, match="Jinja source or a file"):
            ChatFormat(vocabulary(), missing)
    with pytest.raises(ModelError, match="--raw"):
        ChatFormat(vocabulary()).prompt("Hi")


@pytest.mark.parametrize(
    ("request_", "field", "cause"),
    [
        ({"messages": []}, "messages", "at least one"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages", "needs a role"),
        ({"messages": [{"role": "user"}]}, "messages", "needs content"),
        ({"messages": [user(3)]}, "messages", "string or a list"),
        ({"messages": [user(object())]}, "messages", "only text and JSON"),
        ({"messages": "\udb7f"}, "messages", "not valid Unicode"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages", "text, or pictures"),
        ({"messages": [user("x") | {"images": ["abc"]}]}, "messages", "images"),
        ({"messages": [user([{"type": "image", "image": object()}])]}, "messages", "only text"),
        ({"messages": [assistant("", ("1", "f", [1]))]}, "messages", "JSON object"),
        ({"tools": [{"type": "web_search"}]}, "tools", "type function"),
        ({"tools": [tool("a b")]}, "tools", "needs a name"),
        ({"tools": TOOLS * 2}, "tools", "two tools"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "tools", "object's schema"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice", "weather"),
        ({"variables": {"messages": []}}, "template_variables", "cannot set"),
    ],
)
def test_bad_requests(request_, field, cause):
    with pytest.raises(RequestError, match=cause) as raised:
        chat().prompt(**{"messages": "Hi"} | request_)
    assert raised.value.field == field


def test_the_templates_own_refusal_is_passed_on():
    with pytest.raises(RequestError, match="rejects this chat: No way"):
        chat("{{ raise_exception('No\nway') }}").prompt("Hi")


def grown(start, step, then=""):
    loop = f"{{% for i in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{then}"


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ cycler.__init__.__globals__ }}",
        "{{ '{0.__class__}'.format('') }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{% if %}",
        "{{ " + "(" * 5000 + " }}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{% for a in range(99999) %}" + "x" * 50000 + "{% endfor %}",
        "{{ range(10 ** 9) | list }}",
        "{{ 'x' * 10 ** 10 }}",
        "{{ [1] * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10 ** 10) }}",
        "{{ 'x'.ljust(10 ** 10) }}",
        "{{ ['x'] | map('indent', 10 ** 10) | list }}",
        "{{ ('x' * 900000) | wordwrap(1) }}",
        "{{ [1] | tojson(indent=10 ** 10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '%*d' | format(10 ** 10, 1) }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10 ** 10) }}",
        "{% set s = 'x' * 500000 %}{{ s.replace('x', s) }}",
        "{% set s = 'x' * 500000 %}{{ s | join(s) }}",
        "{{ strftime_now('%Y' * 1000) }}",
        "{{a~b}}" * 2001,
        grown("'x'", "n.v ~ n.v"),
        grown("'x'", "n.v + n.v"),
        grown("3", "n.v * n.v"),
        grown("[]", "[n.v, n.v]", "{{ n.v }}"),
        grown("1", "dict(a=n.v, b=n.v)", "{{ n.v }}"),
    ],
    ids=lambda template: template[:50],
)
def test_unsafe_templates_are_stopped(template):
    with pytest.raises(ForwardPassError, match="chat template") as raised:
        ChatFormat(vocabulary(), template).prompt("Hi")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "llama3", "nemo", CHATML])
@each_origin
def test_long_chats_are_within_the_limits(name):
    bare = ChatTemplate(source(name) if name in TEMPLATES else name, SPECIAL)
    messages = [user("Q"), assistant("A")] * 100 + [*EXCHANGE[:2], result(CALL[0], "é🙂\n" * 10**6)]
    assert bare.render(messages, tools=TOOLS).count("é🙂") == 10**6


def test_a_template_of_quadratic_time_takes_2000_messages():
    messages = [user("Q"), assistant("A")] * 1000
    assert ChatTemplate(source("gemma4"), SPECIAL).render(messages).count("<|turn>user\nQ") == 1000


def test_a_chat_of_a_known_shape_is_adapted_as_the_first_was(caplog):
    skips_system = "{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}"
    for _ in range(2):
        assert chat(skips_system).prompt([user("A"), user("B")]).text == "A;B;"
        assert chat(skips_system).prompt([system(""), user("B")]).text == "B;"
        assert chat(skips_system).prompt([system("A"), user("B")]).text == "A\n\nB;"
        chat("{{ 'fixed' }}").prompt("Hi")
    assert caplog.text.count("leaves out") == 2


def test_each_of_parallel_calls_gets_its_own_result():
    calls = [{"id": id, "name": f"f{n}"} for n, id in enumerate("abac")]
    results = [result(id, f"{id}{n}") for n, id in enumerate("xbaab")]
    turns = _one_call_each(read_messages([{"role": "assistant", "tool_calls": calls}, *results]))
    shown = [turn["content"] or turn["tool_calls"][0]["function"]["name"] for turn in turns]
    assert shown == ["f0", "a2", "f1", "b1", "f2", "a3", "f3", "x0", "b4"]
