"""Schemas as libraries write them: what the grammar allows, and what validation then finds."""

import gc
import itertools
import json
import random
import re
import uuid
import weakref
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grammar.test_grammars import accepts, allowed, compiler, matcher, sample
from scripted import scripted
from text.samples import chat, read, tool, vocabulary
from text.test_replies import rendered_reply

from forwardpass import Sampling
from forwardpass.errors import RequestError
from forwardpass.grammar.checker import Checker
from forwardpass.grammar.schema.normal import normalized
from forwardpass.grammar.schema.patterns import opposite, whole_matches
from forwardpass.grammar.schema.regexes import compiled
from forwardpass.grammar.schema.validation import violation
from forwardpass.text.reply.offer import Offer

EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
INTEGER = {"type": "integer"}
UUID4 = "a8098c1a-f86e-41da-bd1a-00112444be1e"


def text(**keywords):
    return {"type": "string", **keywords}


def record(**keywords):
    return {"type": "object", "additionalProperties": INTEGER, **keywords}


def pair(**keywords):
    return {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, **keywords}


AB, A, B = {"a": 1, "b": 2}, {"a": 1}, {"b": 2}
# A schema, values that can be written, and values that can't.
ENFORCED = [
    (text(pattern=r"^\d{2}$"), ["12"], ["١٢"]),
    (text(pattern=r"^[\w-.]{1,4}$"), ["a-_."], ["é"]),
    (text(pattern=r"^\bab\b$"), ["ab"], ["abc"]),
    (text(pattern=r"\bab\b"), ["ab", "x ab."], ["xab", "abx"]),
    (text(pattern=r"^[\uD83D\uDE00-\uD83D\uDE4F]{2}$"), ["😀🙏"], ["😀", "\ufffd\ufffd"]),
    (text(pattern=r"^a|b$"), ["ax", "xb"], ["xa"]),
    (text(pattern=r"^(?!\.)[a-z.]{1,4}$"), ["a.b"], [".ab"]),
    (text(pattern=r"^(?=.*\d)(?=.*[A-Z]).{3,}$"), ["a1B"], ["a1b", "aBc"]),
    (text(pattern=EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    (text(format="path"), ["/a b"], []),
    (text(format="uuid4"), [UUID4], [UUID4.replace("41da", "11da")]),
    (text(format="byte"), ["YQ==", "YWJj"], ["YQ", "a b="]),
    (text(format="date"), ["2000-02-29"], ["2023-02-29"]),
    (text(format="ipv6"), ["::1", "fe80::2:3"], ["1::2::3"]),
    (text(format="uri"), ["https://a.b:80/c?d=e#f", "urn:a:b"], ["a b"]),
    (text(nullable=True, maxLength=1), ["x", None], ["xy"]),
    (text(**{"not": {"enum": ["x", "yz"]}}), ["y", "xx"], ["x", "yz"]),
    (record(propertyNames=text()), [{"Z": 1}], [{"Z": "x"}]),
    (record(propertyNames={"pattern": "^[a-z]+$"}), [AB], [{"Z": 1}]),
    (record(propertyNames={"enum": ["a", "b"]}), [AB, B], [{"c": 1}]),
    (pair(oneOf=[{"required": ["a"]}, {"required": ["b"]}]), [A, B], [AB, {}]),
    (pair(dependencies={"a": ["b"]}), [AB, B, {}], [A]),
    (pair(**{"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}), [AB], [A]),
    ({"type": "array", "items": [INTEGER, text()], "minItems": 2}, [[1, "x"]], [[1], [1, 2]]),
    ({**INTEGER, "minimum": 1, "exclusiveMinimum": True}, [2], [1]),
]


def can_write(schema, value):
    state = compiler(vocabulary()).compile(Sampling(json_schema=schema), None).copy()
    for byte in json.dumps(value, ensure_ascii=False).encode():
        if byte not in allowed(state):
            return False
        state.consume(byte)
    return not vocabulary().end_tokens.isdisjoint(allowed(state))


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_enforced_in_an_answer(schema, good, bad):
    for value in [*good, *bad]:
        assert can_write(schema, value) == (value in good), value
        assert (violation(value, normalized(schema)) is None) == (value in good), value


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "lfm2"])
def test_enforced_in_calls(name):
    tools = [tool(f"f{n}", {"a": schema}) for n, (schema, _, _) in enumerate(ENFORCED)]
    for spec, (_, good, bad) in zip(tools, ENFORCED, strict=True):
        prompt = chat(name).prompt("Go", tools=[spec], tool_choice="required", thinking=False)
        for value in [*good, *bad]:
            reply = rendered_reply(name, [(spec["function"]["name"], {"a": value})])[1]
            reply = reply.removeprefix("<think>\n\n</think>\n\n")
            assert accepts(prompt, reply) == (value in good), reply


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "lfm2"])
def test_as_many_tools_as_openai_takes(name):
    def arguments(n):
        kinds = [text(), INTEGER, text(enum=[f"x{n}", "y"]), {"type": "array", "items": text()}]
        return {f"argument_{n}_{k}": {**kinds[k % 4], "description": "d" * 80} for k in range(16)}

    tools = [tool(f"tool_{n}", arguments(n), [f"argument_{n}_1"]) for n in range(128)]
    prompt = chat(name).prompt("Go", tools=tools, tool_choice="required", thinking=False)
    start = matcher(prompt, untrusted=True)
    for value in (1, True):
        reply = rendered_reply(name, [("tool_127", {"argument_127_1": value})])[1]
        tokens = prompt.vocabulary.encode(reply.removeprefix("<think>\n\n</think>\n\n"))
        assert start.may_end_with(tokens) == (value is not True)


def random_pattern(rng, depth=2):
    atoms = ["a", "b", r"\.", ".", "[ab]", "[^a]", r"\w", r"\W"]
    parts = []
    for _ in range(rng.randint(1, 3)):
        is_group = depth and rng.random() < 0.3
        branches = (random_pattern(rng, depth - 1) for _ in range(2))
        atom = f"({'|'.join(branches)})" if is_group else rng.choice(atoms)
        parts.append(atom + rng.choice(["", "", "*", "+", "?", "{1,2}"]))
    return "".join(parts)


def test_rewritten_patterns_match_what_python_finds():
    rng = random.Random(0)
    texts = ["".join(t) for n in range(5) for t in itertools.product("ab.\n", repeat=n)]
    for _ in range(60):
        body, ahead = "a" + random_pattern(rng, 1), random_pattern(rng, 0)
        start = rng.choice(["", "^", r"\b", r"^\b", f"^(?!{ahead})", f"^(?={ahead}$)", "(^|b)"])
        pattern = start + rng.choice([body, r"[a.]b?"]) + rng.choice(["", "$", r"\b", r"\b$"])
        regexes = [re.compile(regex) for regex in whole_matches(pattern)]
        other = opposite(ahead)
        for each in texts:
            found = re.search(pattern.replace("$", r"\Z"), each)
            assert all(regex.fullmatch(each) for regex in regexes) == bool(found), (pattern, each)
            if other is not None:
                assert bool(re.fullmatch(other, each)) != bool(re.search(ahead, each)), ahead


def random_schema(rng, depth):
    small = {**INTEGER, "minimum": rng.randint(0, 3), "maximum": rng.randint(3, 6)}
    leaves = [small, {"enum": rng.sample([1, 2, "a", "b", None, True], 2)}, text(pattern="^[ab]$")]
    if not depth:
        return rng.choice(leaves)
    one, two, three = (random_schema(rng, depth - 1) for _ in range(3))
    both = {"type": "object", "properties": {"a": one, "b": two}, "additionalProperties": False}
    return rng.choice(
        [
            {rng.choice(["oneOf", "anyOf", "allOf"]): [one, two]},
            {"allOf": [one], "not": two},
            {"anyOf": [one, two], "if": three, "then": one, "else": two},
            {"type": "array", "items": one, "maxItems": 3, "uniqueItems": True, "contains": two},
            {**both, "dependentRequired": {"a": ["b"]}, "minProperties": 1},
            {**both, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ]
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4"])
def test_a_sampled_call_passes_just_if_jsonschema_takes_it(name):
    rng, outcomes = random.Random(0), []
    for _ in range(25):
        spec = tool("f", {"a": random_schema(rng, rng.randint(1, 2))})
        prompt = chat(name).prompt("Go", tools=[spec], tool_choice="f", thinking=False)
        oracle = jsonschema.Draft202012Validator(spec["function"]["parameters"])
        try:
            replies = [sample(prompt, rng.choice, limit=500) for _ in range(3)]
        except RequestError:
            continue  # it contradicts itself
        for tokens in replies:
            ((_, arguments),) = read(prompt.reader(), tokens)[2]
            outcomes.append(oracle.is_valid(arguments))
            try:
                Checker(None, prompt.format.offer).call("f", json.dumps(arguments))
                assert outcomes[-1], (spec, arguments)
            except RequestError:
                assert not outcomes[-1], (spec, arguments)
    assert outcomes.count(True) > outcomes.count(False) > 0


@pytest.mark.parametrize(
    ("schema", "value", "fault"),
    [
        ({"multipleOf": 0.01}, 0.07, None),
        ({"pattern": r"^\p{L}(?<x>.)\k<x>$"}, "éab", "$ breaks `pattern`"),
        ({"properties": {"a": {"uniqueItems": True}}}, {"a": [1, 1]}, "$.a breaks `uniqueItems`"),
        ({"$ref": "#x", "$defs": {"a": {"$anchor": "x", "const": 1}}}, 2, "$ breaks `const`"),
        ({"pattern": r"^(a|aa)+\1b"}, "a" * 99 + "cb", "it takes too long to check"),
    ],
)
def test_validation(schema, value, fault, monkeypatch):
    monkeypatch.setattr("forwardpass.grammar.schema.validation._SECONDS", 0.1)
    assert violation(value, normalized(schema)) == fault


def test_a_reference_to_another_document_is_refused():
    with pytest.raises(RequestError, match="leads to nothing"):
        can_write({"$ref": "other.json#/a"}, 1)


def test_a_required_call_that_cannot_be_read_is_no_success():
    with pytest.raises(RequestError, match="can't be read"):
        Checker(None, Offer(required=True)).answer("text")


class Cat(pydantic.BaseModel):
    k: Literal["cat"] = "cat"
    kittens: list[Annotated["Cat | Dog", pydantic.Field(discriminator="k")]] = []


class Dog(pydantic.BaseModel):
    k: Literal["dog"] = "dog"


class Everything(pydantic.BaseModel):
    path: Path
    data: bytes
    secret: pydantic.SecretStr
    id: pydantic.UUID4
    numbers: set[int]
    point: dict[Literal["x", "y"], int]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="k")]


def test_pydantic_types():
    pet = {"k": "cat", "kittens": [{"k": "dog"}]}
    given = {"path": "/a", "data": "b", "secret": "c", "id": UUID4, "numbers": [1, 1, 2]}
    given |= {"point": {"y": 1}, "pet": pet}
    parsed = scripted(json.dumps(given)).generate("hi", json_schema=Everything).parsed
    assert (parsed.path, parsed.data, parsed.secret.get_secret_value()) == (Path("/a"), b"b", "c")
    assert (parsed.id, parsed.numbers, parsed.point) == (uuid.UUID(UUID4), {1, 2}, {"y": 1})
    assert parsed.pet == Cat(kittens=[Dog()])
    assert not can_write(Everything, given | {"pet": {}})


def test_large_patterns_do_not_pile_up():
    patterns = [weakref.ref(compiled(f"a{{{30_000 + n}}}")) for n in range(6)]  # 3 MB each
    assert [bool(pattern()) for pattern in patterns] == [False] * 4 + [True] * 2


def test_validating_makes_no_class():
    violation(1, INTEGER)
    gc.collect()
    classes = len(object.__subclasses__())
    assert violation(1, INTEGER) is None and violation("1", INTEGER) == "$ breaks `type`"
    assert len(object.__subclasses__()) == classes


def test_the_latest_grammars_are_kept():
    def compile(number):
        return compiler(vocabulary()).compile(Sampling(regex=f"kept{number}"), None)

    first = [compile(number) for number in range(17)]
    assert compile(1) is first[1] and compile(0) is not first[0]
