import json
import math

import pytest
import tiny
from commands import invoke

import forwardpass as fp

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def run(*arguments, **options):
    return invoke("run", "-m", tiny.path(), "-t1", *arguments, **options)


@pytest.fixture(scope="module")
def llm():
    with fp.LLM(tiny.path(), threads=1) as llm:
        yield llm


def test_stdout_is_the_answer_and_stderr_says_how_it_ended(llm):
    status, out, err = run("Hi", "there", "--seed=3", "--max-tokens=9", "--ignore-eos")
    expected = llm.chat("Hi there", seed=3, max_tokens=9, ignore_eos=True).text
    assert (status, out) == (0, expected.removesuffix("\n") + "\n")
    assert "first token in" in err and "9 out" in err and "tokens/s" in err
    assert "cut off by --max-tokens" in err


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (["--temperature=2", "--top-k=7"], {"temperature": 2, "top_k": 7}),
        (["--top-p=0.3"], {"top_p": 0.3}),
        (["--min-p=0.5"], {"min_p": 0.5}),
        (["--repetition-penalty=0.3"], {"repetition_penalty": 0.3}),
        (["--presence-penalty=-4"], {"presence_penalty": -4}),
        (["--frequency-penalty=-4"], {"frequency_penalty": -4}),
        (["--logit-bias=65=6", "--logit-bias=66=-inf"], {"logit_bias": {65: 6, 66: -math.inf}}),
        (["--regex=[0-9]+"], {"regex": "[0-9]+"}),
        (["--choice=yes", "--choice=no"], {"choices": ["yes", "no"]}),
        (["--json-object"], {"json_object": True}),
        (['--json-schema={"type": "integer"}'], {"json_schema": {"type": "integer"}}),
        (['--grammar=root ::= "ab"+'], {"grammar": 'root ::= "ab"+'}),
    ],
)
def test_a_flag_does_what_its_keyword_does(llm, flags, keywords):
    tokens = run("Hi", "--seed=1", "--max-tokens=16", "--json", *flags).json["token_ids"]
    assert tokens == llm.chat("Hi", seed=1, max_tokens=16, **keywords).token_ids
    assert tokens != llm.chat("Hi", seed=1, max_tokens=16).token_ids


def test_raw_and_system(llm):
    greedy = ("--temperature=0", "--max-tokens=8", "--json")
    expected = llm.generate("Once", temperature=0, max_tokens=8)
    assert run("--raw", "Once", *greedy).json["token_ids"] == expected.token_ids
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Once"}]
    expected = llm.chat(messages, temperature=0, max_tokens=8)
    assert run("--system=Be brief", "Once", *greedy).json["token_ids"] == expected.token_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_goes_before_the_prompt(llm, encoding):
    flags = ("--raw", "--max-tokens=1", "--prompt-logprobs=0")
    scored = run("Sum up", *flags, stdin="café\n".encode(encoding)).json["prompt_logprobs"]
    assert (
        llm.tokenizer.decode([ord("c"), *(t["token_id"] for t in scored[1:])]) == "café\n\nSum up"
    )


def test_several_answers_with_logprobs(llm):
    lines = run("Hi", "-n2", "--seed=0", "--max-tokens=3", "--logprobs=2").out.split("\n")[:-1]
    expected = llm.chat("Hi", n=2, seed=0, max_tokens=3, logprobs=2)
    for line, completion in zip(lines, expected, strict=True):
        best = completion.logprobs[0].top[0]
        shown = json.loads(line)["logprobs"][0]["top"][0]
        assert shown == {"token_id": best.token_id, "logprob": best.logprob}


def test_a_stop_string_is_left_out():
    _, out, err = run("Hi", "--no-thinking", "--choice=one, two", "--stop=,")
    assert out == "one\n" and "stop string" in err


def test_a_tool_call_is_a_line_of_json(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    flags = (
        "--tools",
        tmp_path / "tools.json",
        "--tool-choice=weather",
        "--no-parallel-tool-calls",
    )
    call = run("Hi", "--no-thinking", *flags).json
    assert (call["name"], call["arguments"]) == ("weather", {"city": "Oslo"})


def test_reasoning_is_dimmed_and_kept_off_stdout(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    flags = ("--thinking", "--reasoning-budget=3", f"--logit-bias={ord('Z')}=50", "--choice=4")
    _, out, err = run("Hi", *flags, on_terminal=True)
    assert out == "4\n" and err.startswith("\x1b[2mZ") and "of reasoning" in err


def test_an_answer_cannot_drive_the_terminal_but_reaches_a_pipe_exactly():
    text = "a\x1b]0;title\x07\x9b2J\rb\u202ec\td"
    assert run("Hi", "--no-thinking", "--choice", text).out == text + "\n"
    shown = run("Hi", "--no-thinking", "--choice", text, on_terminal=True).out
    assert shown == r"a\x1b]0;title\x07\x9b2J\rb\u202ec" + "\td\n"
    as_json = run("Hi", "--no-thinking", "--choice", text, "--json", on_terminal=True)
    assert as_json.json["text"] == text and as_json.out[:-1].isprintable()


def test_a_full_context_is_reported_or_shifted():
    flags = ("--raw", "--context=32", "--ignore-eos", "--max-tokens=100", "--seed=0")
    assert "4 out" in (err := run("1" * 28, *flags).err) and "full context" in err
    assert "100 out" in (err := run("1" * 28, *flags, "--overflow=shift").err) and "shifted" in err
    assert "40" in (error := run("1" * 40, *flags).error) and "32" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no prompt"),
        (["Hi", "--temperature=-1"], "temperature"),
        (["Hi", "--top-p=nan"], "top_p"),
        (["Hi", "--logit-bias=999=1"], "logit_bias"),
        (["Hi", "--logit-bias=five"], "--logit-bias"),
        (["Hi", "--json-schema={oops"], "--json-schema"),
        (["Hi", f"--tools=[{'1' * 5000}]"], "--tools"),
        (["Hi", "--json-schema=absent.json"], "absent.json"),
        (["Hi", "--regex=("], "regex"),
        (["Hi", "--raw", "--system=x"], "--raw"),
        (["Hi", "--threads=0"], "threads"),
    ],
)
def test_a_bad_option_is_named(arguments, cause):
    assert cause in run(*arguments).error


def test_input_that_is_not_text_is_refused():
    assert "standard input is not utf-8" in run("Hi", stdin=b"caf\xe9 au lait").error
