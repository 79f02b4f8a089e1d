import contextlib
import gzip
import json
import random

import pytest

from forwardpass import ForwardPassError
from forwardpass.batch.source import Source

CSV = 'id,prompt\na,Why?\nb,"Say ""café"", then; stop"\nc,"two\nlines"\n'
PROMPTS = {"a": "Why?", "b": 'Say "café", then; stop', "c": "two\nlines"}
JSONL = "".join(
    json.dumps({"id": id, "prompt": prompt}, ensure_ascii=False) + "\n"
    for id, prompt in PROMPTS.items()
)


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        return Source(tmp_path / "in", encoding)

    return read


def with_delimiter(delimiter):
    return CSV.replace(",", delimiter).replace(f"{delimiter} then", ", then")


VARIANTS = {
    **{
        f"{name} {encoding}": text.encode(encoding)
        for name, text in (("csv", CSV), ("jsonl", JSONL))
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "csv crlf": CSV.replace("\n", "\r\n"),
    "csv cr": CSV.replace("\n", "\r"),
    "jsonl crlf": JSONL.replace("\n", "\r\n"),
    "jsonl blank lines": "\n" + JSONL.replace("\n", "\n \n"),
    "jsonl joined": JSONL.replace("\n{", "\n\ufeff{"),
    "csv blank rows": "\n" + CSV.replace("\nb", "\n\n,\nb") + ",\n",
    "no last newline": CSV[:-1],
    "semicolons": with_delimiter(";"),
    "tabs": with_delimiter("\t"),
    "spaces": with_delimiter(", "),
    "letter case": CSV.replace("id,prompt", '"ID", Prompt '),
    "title": "Prompts for May,\n\n" + CSV,
    "excel's hint": "sep=;\n" + with_delimiter(";"),
    "trailing delimiters": CSV.replace("prompt\n", "prompt,\n").replace("?\n", "?,\n"),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_files_as_people_save_them(read, content):
    source = read(content)
    assert {row.id: row.fields["prompt"] for row in source.rows()} == PROMPTS
    assert (source.count, source.digest) == (3, read(CSV).digest)


def test_a_single_column_has_no_delimiter(read):
    rows = read('Prompt\nHello, you; there\n"A, b"\n').rows()
    assert [(r.id, r.fields["prompt"]) for r in rows] == [(1, "Hello, you; there"), (2, "A, b")]


def test_other_columns_are_kept_apart_and_announced(read, caplog):
    caplog.set_level("INFO")
    [row] = read("Topic,prompt,System\nsky,Why?,Be brief\n").rows()
    assert (row.fields, row.extra) == ({"prompt": "Why?", "system": "Be brief"}, {"Topic": "sky"})
    [row] = read('{"prompt": "Why?", "seed": 1, "temprature": 2}').rows()
    assert (row.fields, row.extra) == ({"prompt": "Why?", "seed": 1}, {"temprature": 2})
    assert "'Topic'" in caplog.text and "'temprature'" in caplog.text


@pytest.mark.parametrize(
    "content", ['prompt,"My\nnote"\nWhy?,x\n', '"My\r\nnote",prompt\r\nx,Why?\r\n']
)
def test_a_name_with_a_line_break_makes_no_row(read, content):
    [row] = read(content).rows()
    assert (row.line, row.fields, row.extra) == (3, {"prompt": "Why?"}, {"My\nnote": "x"})


def test_an_open_quote_in_the_header_swallows_no_row(read):
    assert read('prompt,"note\nWhy?,x\nHow?,"y"\n').count == 2


def test_a_code_page_must_be_named(read):
    with pytest.raises(ForwardPassError, match=r"line 3 .*--encoding cp1252"):
        read(CSV.encode("cp1252"))
    assert read(CSV.encode("cp1252"), "cp1252").digest == read(CSV).digest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("id,prompt\n", "no rows"),
        ("id,question\n1,Why?\n", "column named prompt"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ('id,prompt\n1,"open\n2,next\n', "line 2 on, a quote"),
        ('[{"prompt": "a"}]', "one JSON document"),
        ('{\n  "prompt": "a"\n}', "one JSON document"),
        (b"PK\x03\x04...", "workbook"),
        (gzip.compress(JSONL.encode()), "compressed"),
        (CSV.encode("utf-16")[:-1], "not utf-16"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, content, cause):
    with pytest.raises(ForwardPassError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n\n{"prompt": \n{"prompt": "z"}', "not valid JSON"),
        ('{"prompt": "a"}\n\n{"seed": NaN}\n{"prompt": "z"}', "not valid JSON"),
        ('{"prompt": "a"}\n\n' + "[" * 10**5 + '\n{"prompt": "z"}', "not valid JSON"),
        ('{"prompt": "a"}\n\n"text"\n{"prompt": "z"}', "must be an object"),
        (b'{"prompt": "a"}\n\n{"prompt": "\xe9"}\n{"prompt": "z"}', "not text"),
        ("id,prompt\n1,a\n2,Hello, world\n3,z", "3 cells for 2 columns"),
        ('id,prompt\n1,a\n2,"Hi" he said\n3,z', "quote"),
        ("id,prompt\n1,a\n2,\n3,z", "empty"),
    ],
    ids=range(8),
)
def test_a_bad_row_leaves_its_neighbours_alone(read, content, cause):
    first, bad, last = read(content).rows()
    assert (first.fields, last.fields) == ({"prompt": "a"}, {"prompt": "z"})
    assert bad.line == 3 and cause in bad.problem


def test_a_file_that_changes_under_the_job_is_noticed(read):
    source = read(JSONL)
    read(JSONL + JSONL)
    with pytest.raises(ForwardPassError, match="changed"):
        list(source.rows())


def test_damaged_files_give_rows_or_a_message(read):
    generator = random.Random(0)
    readable = 0
    for _ in range(1500):
        variant = generator.choice(list(VARIANTS.values()))
        data = bytearray(variant.encode() if isinstance(variant, str) else variant)
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(data))
            noise = generator.choices(b'\0\n\r",;{}[\\\x1f\xff\xd8 a', k=generator.randint(0, 3))
            data[at : at + generator.randint(0, 3)] = noise
        with contextlib.suppress(ForwardPassError):
            source = read(bytes(data))
            assert len(list(source.rows())) == source.count
            readable += 1
    assert readable > 500
