"""Prompts from a template, and answers as a spreadsheet."""

import csv
import json
import random

import pytest
import tiny
from commands import invoke, read_lines

import forwardpass as fp
from forwardpass.batch.sheet import write_sheet
from forwardpass.batch.source import Source
from forwardpass.batch.template import Template
from forwardpass.errors import RequestError

CLEAN = 'ID,Text,Target language\na,the cat,French\nb,"=1+1, {text}",Dutch\n'
TEMPLATE = 'Into {target language}: {{ Text }} {"a": {"b": 1}} \\{x}'
PROMPTS = [
    'Into French: the cat {"a": {"b": 1}} {x}',
    'Into Dutch: =1+1, {text} {"a": {"b": 1}} {x}',
]


def source(tmp_path, text, template=TEMPLATE, encoding="utf-8", name="in.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return Source(tmp_path / name, None, Template(template))


def read_sheet(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        ("Text to translate,,\n\n" + CLEAN.replace("\n", "\r\n,,\r\n"), "utf-8-sig"),
        ("Text\n\n" + CLEAN, "utf-8"),
        (CLEAN.replace("Target language", '"Target\nlanguage"'), "utf-8"),
        ("id;TEXT; TARGET LANGUAGE \na;the cat ;French\nb;=1+1, {text};Dutch", "utf-16"),
    ],
)
def test_a_template_is_filled_from_the_columns(text, encoding, tmp_path):
    rows = list(source(tmp_path, text, encoding=encoding).rows())
    assert [(row.id, row.fields["prompt"]) for row in rows] == [*zip("ab", PROMPTS, strict=True)]


def test_json_lines_fill_it_too(tmp_path):
    text = '{"n": 2, "system": ["x"]}\n{"n": 3}\n{"n": null, "system": ""}'
    good, lacking, empty = source(tmp_path, text, "{n} {system}", name="in.jsonl").rows()
    assert good.fields == {"prompt": '2 ["x"]'}
    assert "no column is named 'system'" in lacking.problem and "all empty" in empty.problem


def test_an_id_of_zero_is_filled_in(tmp_path):
    [row] = source(tmp_path, '{"id": 0, "text": "Hi"}', "{id}: {text}", name="in.jsonl").rows()
    assert row.fields == {"prompt": "0: Hi"}


@pytest.mark.parametrize(
    ("text", "template", "words"),
    [
        (CLEAN, "{text} {langauge}", "no column is named 'langauge'.*'Target language'"),
        (CLEAN, "{nothing}", "no column is named 'nothing'"),
        (CLEAN, "Translate this", "columns in braces"),
        ("Text,text\na,b", "{text}", "two columns"),
    ],
)
def test_what_cannot_be_filled_is_named(text, template, words, tmp_path):
    with pytest.raises(RequestError, match=words):
        source(tmp_path, text, template)


def test_the_answers_lie_beside_the_inputs(tmp_path):
    source(tmp_path, CLEAN)
    inner = {"type": "object", "properties": {"n": {"const": -5}}, "required": ["n"]}
    fields = {"text": {"enum": ["@x", "@y"]}, "size": inner | {"additionalProperties": False}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    schema["type"], sheet = "object", tmp_path / "out.csv"
    command = ["batch", tmp_path / "in.csv", "-m", tiny.path(), "-t1", "--template", TEMPLATE]
    command += ["--csv", sheet, "--seed=1", "--json-schema", json.dumps(schema)]
    assert invoke(*command).status == 0
    with fp.LLM(tiny.path(), threads=1) as llm:
        a, b = (llm.chat(each, seed=1, json_schema=schema).parsed["text"] for each in PROMPTS)
    assert read_sheet(sheet) == [
        ["ID", "Text", "Target language", "answer.text", "size.n", "finish_reason", "error"],
        ["a", "the cat", "French", f"'{a}", "-5", "stop", ""],
        ["b", "'=1+1, {text}", "Dutch", f"'{b}", "-5", "stop", ""],
    ]
    assert len(read_lines(tmp_path / "out.csv.jsonl")) == 2

    assert invoke(*command).status == 0
    sheet.write_text("my notes")
    assert "holds something else" in invoke(*command).error
    assert sheet.read_text() == "my notes"
    assert "the input" in invoke(*command, "--csv", tmp_path / "in.csv").error


def test_no_cell_runs_as_a_formula_and_none_is_lost(tmp_path):
    rng = random.Random(0)
    pieces = ["=", "+", "-", "@", "＝", " ", "\t", "\r", "\n", '"', ";", "1", "A1", "é"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(500)]
    rows = source(tmp_path, "=a;b\n" + "x;y\n" * 501, "{b}")
    results = [{"text": text, "finish_reason": "stop", "error": None} for text in texts]
    results.append({"error": {"message": "too long"}})
    (tmp_path / "out.jsonl").write_text("".join(json.dumps(each) + "\n" for each in results))
    write_sheet(tmp_path / "out.csv", rows, tmp_path / "out.jsonl", False)
    header, *lines, failed = read_sheet(tmp_path / "out.csv", ";")
    assert header == ["'=a", "b", "answer", "finish_reason", "error"]
    assert failed == ["x", "y", "", "", "too long"]
    for text, (_, _, cell, _, _) in zip(texts, lines, strict=True):
        assert cell.removeprefix("'") == text
        assert not cell.strip().startswith((*"=+-@＝",)) or cell[1:].isdigit()
