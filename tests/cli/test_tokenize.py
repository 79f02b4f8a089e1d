import tiny
from commands import invoke


def tokenize(*arguments, **options):
    return invoke("tokenize", "-m", tiny.path(), *arguments, **options)


def test_each_token_is_shown_with_its_id():
    expected = ["  1  '\\x01'", "262  ' the'", "195  b'\\xc3'", "169  b'\\xa9'", " 10  '\\n'"]
    assert tokenize(stdin="\x01 theé\n").out.splitlines() == expected


def test_other_forms():
    assert tokenize("A", "the", "--ids").out == "65 262\n"
    assert tokenize("A the", "--count").out == "2\n"
    assert tokenize("A the", "--json").json == {"ids": [65, 262], "pieces": ["A", " the"]}


def test_ids_decode_again():
    assert tokenize("--decode", stdin=tokenize("--ids", "naïve 🙂").out).out == "naïve 🙂\n"
    assert tokenize("--decode", "[65, 262]").out == "A the\n"


def test_bad_ids_are_named():
    assert "9999" in tokenize("--decode", "9999").error
    assert "'six'" in tokenize("--decode", "5", "six").error
