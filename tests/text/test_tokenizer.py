import dataclasses
import io
import json
import random
import re
import shutil
from pathlib import Path

import gguf
import pytest
import regex
import tiny
from support import EXPECTS_SHARED, SMALL_MODEL, downloaded, oracle, shared
from text.samples import metadata, read, vocabulary

from forwardpass.checkpoint.checkpoint import Checkpoint
from forwardpass.errors import ForwardPassError, ModelError, RequestError
from forwardpass.text.prompt.chat import ChatFormat
from forwardpass.text.recommended import recommended_sampling
from forwardpass.text.reply.reader import ReplyReader
from forwardpass.text.tokenizer.added import AddedToken, AddedTokens
from forwardpass.text.tokenizer.from_gguf import gguf_vocabulary
from forwardpass.text.tokenizer.load import load_vocabulary
from forwardpass.text.tokenizer.pretokenizers import PRE_TOKENIZERS
from forwardpass.text.tokenizer.spelling import spell_bytes
from forwardpass.text.tokenizer.to_gguf import tokenizer_metadata
from forwardpass.text.tokenizer.tokenizer import Tokenizer, open_vocabulary

ALPHABET = [
    *"ab the ABC'sll 123  \n\r\t.,!/-_$<>|`éßЖ你好한ー٣½🙂",
    "\u0301",
    "\xa0",
    "\u3000",
    "'RE",
]
BYTES = [spell_bytes(bytes([byte])) for byte in range(256)]


def random_texts(count=150):
    rng = random.Random(0)
    return ["".join(rng.choices(ALPHABET, k=rng.randrange(1, 30))) for _ in range(count)]


def shared_texts(name="gpt-2"):
    text = shared("vocab", f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    return text.split("\n__ggml_vocab_test__\n")[:-1]


def hard_texts():
    """Ours, and llama.cpp's own test cases where they are at hand."""
    own = ["", " ", "\n\n\n", " \t\n x", "It's 1234567 o'clock!!", "naïve ёж 漢字 🦊", "a  b   c"]
    return own + (shared_texts() if EXPECTS_SHARED else [])


def folder_checkpoint(folder):
    return Checkpoint("model", "safetensors", Path(folder), {}, {})


def write_files(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def byte_level_json(**changes):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {token: id for id, token in enumerate(BYTES)}, "merges": []}
    return {"model": model, "pre_tokenizer": step, "decoder": step, **changes}


@pytest.fixture(scope="module", params=["own", "published"] if EXPECTS_SHARED else ["own"])
def llama(request, tmp_path_factory):
    if request.param == "published":
        return open_vocabulary(shared("vocab", "ggml-vocab-llama-spm.gguf"))
    folder = tiny.with_sentencepiece(tmp_path_factory.mktemp("llama"))
    return gguf_vocabulary(tokenizer_metadata(folder_checkpoint(folder), 320))


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm", "phi-3"])
def test_shared_cases(name):
    tokenizer = Tokenizer.load(shared("vocab", f"ggml-vocab-{name}.gguf"))
    lines = shared("vocab", f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    for text, line in zip(shared_texts(name), lines, strict=True):
        ids = [int(id) for id in line.split()]
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


def crossing_merges(words):
    """Merges for all neighbours, so that a cut in a wrong place changes the ids."""
    pairs = sorted({(w[i], w[i + 1]) for w in words for i in range(len(w) - 1)})
    longer = sorted({(w[i : i + 2], w[i + 2]) for w in words for i in range(len(w) - 2)})
    random.Random(0).shuffle(pairs)
    return [a + b for a, b in pairs + longer], [f"{a} {b}" for a, b in pairs + longer]


def llama_cpp_encoder(path, keys):
    llama_cpp = oracle("llama_cpp")
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=False, special=True)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_tokenizers_match_llama_cpp(pre, tmp_path):
    texts = hard_texts() + random_texts()
    if pre in ("tekken", "pixtral", "gpt-4o", "llama4"):
        # llama.cpp only approximates their patterns: it knows the case of ASCII letters alone.
        texts = hard_texts() + [t.translate(dict.fromkeys(map(ord, "éßЖ\u0301"))) for t in texts]
    if pre == "kimi-k2":  # llama.cpp knows neither its cuts at capitals, nor its combining marks
        texts = [regex.sub(r"\p{M}", "", text.lower()) for text in texts]
    if pre in ("deepseek-coder", "deepseek-llm"):  # it also leaves this out of their CJK range
        texts = [text.replace("\u3000", "") for text in texts]
    made, merges = crossing_merges([spell_bytes(text.encode()) for text in texts])
    tokens = [*BYTES, *made, "Hello"]  # no merge makes the last
    keys = metadata(tokens, [1] * len(tokens), model="gpt2", pre=pre, merges=merges)
    expected, ours = llama_cpp_encoder(tmp_path / "v.gguf", keys), gguf_vocabulary(keys)
    assert [text for text in texts if ours.encode(text) != expected(text)] == []


@pytest.mark.parametrize("kind", ["gemma4", "llama"])
def test_sentencepiece_kinds_match_llama_cpp(kind, tmp_path):
    texts = hard_texts() + random_texts()
    words = [
        word
        for text in texts
        for word in text.replace(" ", "▁").split("\n")
        if word.isascii() or "🙂" not in word
    ]
    made, merges = crossing_merges(words)
    added = ["<unk>", "<s>", "</s>"]
    plain = [*sorted(set("".join(words))), *made, "\n"]
    tokens = [*added, *(f"<0x{byte:02X}>" for byte in range(256)), *plain]
    scores = [-float(id // 3) for id in range(len(tokens))]  # with ties
    types = [3] * 3 + [6] * 256 + [1] * len(plain)
    keys = metadata(tokens, types, model=kind, merges=merges, scores=scores, bos_token_id=1)
    expected, ours = llama_cpp_encoder(tmp_path / "v.gguf", keys), gguf_vocabulary(keys)
    texts.append("<s>a</s> b <s>")
    assert [text for text in texts if ours.encode(text) != expected(text)] == []


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("llama-bpe", "3333+777", ["333", "3", "+", "777"]),
        ("qwen2", "I'M 12 e\u0301a", ["I", "'M", " ", "1", "2", " e", "\u0301a"]),
        ("qwen35", "I'M 12 e\u0301a", ["I", "'M", " ", "1", "2", " e\u0301a"]),
        ("tekken", "éÉté's 12", ["é", "Été", "'s", " ", "1", "2"]),
        ("gpt-4o", "éÉté's 1234", ["é", "Été's", " ", "123", "4"]),
        ("kimi-k2", "aB's你好c 1234", ["a", "B's", "你好", "c", " ", "123", "4"]),
    ],
)
def test_words(pre, text, words):
    assert PRE_TOKENIZERS[pre].split(text) == words


@pytest.mark.parametrize(("pre", "ids"), [("llama-bpe", [257]), ("qwen2", [256, ord("c")])])
def test_whole_word_wins_over_merges_in_llama3(pre, ids):
    keys = metadata([*BYTES, "ab", "abc"], [1] * 258, model="gpt2", pre=pre, merges=["a b"])
    assert gguf_vocabulary(keys).encode("abc") == ids


@pytest.mark.parametrize("field", ["pre", "model"])
def test_unknown_kind_is_named(field):
    with pytest.raises(ModelError, match=r"'novel'.*not supported.*gpt-?2"):
        vocabulary(**{field: "novel"})


@pytest.mark.parametrize(
    "model", [SMALL_MODEL, "llama", "mistral", "gemma3", "phi3-window", "qwen3"]
)
def test_folders_match_transformers(model):
    transformers = oracle("transformers")
    folder = downloaded(model).path if "/" in model else shared("zoo", model, "hf")
    # For SmolLM2, AutoTokenizer puts GPT-2's pre-tokenizer in place of the one in tokenizer.json.
    loader = transformers.PreTrainedTokenizerFast if "/" in model else transformers.AutoTokenizer
    expected, ours = loader.from_pretrained(folder), Tokenizer.load(folder)
    marked = ["a</s>b <s> c", "<|im_start|>user\nHi<|im_end|>\n"]
    for text in hard_texts() + random_texts() + marked:
        assert ours.encode(text, bos=True) == expected.encode(text), text


def test_written_metadata_tokenizes_alike(tmp_path):
    checkpoint = downloaded()
    keys = tokenizer_metadata(checkpoint, 49160)
    original, written = load_vocabulary(checkpoint), gguf_vocabulary(keys)
    assert keys["tokenizer.ggml.pre"] == "smollm"
    assert (written.size, written.token_bytes(49159)) == (49160, b"")
    assert (written.end_tokens, written.templates) == (original.end_tokens, original.templates)
    texts = [*random_texts(), "<|im_start|>Hi<|im_end|>"]
    assert [written.encode(text) for text in texts] == [original.encode(text) for text in texts]
    expected = llama_cpp_encoder(tmp_path / "v.gguf", keys)
    assert [expected(text) for text in texts] == [original.encode(text) for text in texts]


@pytest.mark.parametrize(
    "name",
    ["falcon", "llama-bpe", "smaug-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-coder"],
)
def test_pre_tokenizer_is_named_by_what_it_does(name, tmp_path):
    pre, spec = PRE_TOKENIZERS[name], byte_level_json()
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    steps = [*splits, spec["pre_tokenizer"] | {"use_regex": False}]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    spec["model"]["ignore_merges"] = pre.whole_words
    checkpoint = folder_checkpoint(write_files(tmp_path, tokenizer=spec))
    assert tokenizer_metadata(checkpoint, 256)["tokenizer.ggml.pre"] == name


def test_scores_are_made_from_merges_where_there_is_no_tokenizer_model(tmp_path):
    shutil.copy(shared("zoo", "llama", "hf", "tokenizer.json"), tmp_path)
    written = gguf_vocabulary(tokenizer_metadata(folder_checkpoint(tmp_path), 512))
    expected = open_vocabulary(shared("zoo", "llama", "model.gguf"))
    assert [written.encode(t) for t in shared_texts()] == [
        expected.encode(t) for t in shared_texts()
    ]


@pytest.mark.parametrize(
    "options",
    [
        {
            "model_type": "bpe",
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {
            "model_type": "unigram",
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
        {"model_type": "unigram"},
    ],
)
def test_bare_tokenizer_model_matches_sentencepiece(options, tmp_path):
    sentencepiece = oracle("sentencepiece")
    lines = Path(__file__).with_name("samples.py").read_text("utf-8").splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        **{"vocab_size": 450, "byte_fallback": True, "minloglevel": 2, "num_threads": 1} | options,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ours = Tokenizer.load(tmp_path)
    written = gguf_vocabulary(tokenizer_metadata(folder_checkpoint(tmp_path), 450))
    for text in ["def read(the tokens):", " two  spaces ", "ﬁne é 你好🙂", "return self\ncalls"]:
        assert ours.encode(text) == written.encode(text) == expected.encode(text), text
        assert ours.decode(ours.encode(text)) == expected.decode(expected.encode(text))


def test_unigram_json_keeps_a_quoted_control_token_as_text(tmp_path):
    pieces = ["<unk>", "</s>", "▁", "▁ab", "▁a", "bc", *"abc</s>"]
    scores = [0, 0, -3, -2, -2, -2, *[-5] * 7]
    spec = {
        "model": {"type": "Unigram", "unk_id": 0, "vocab": list(zip(pieces, scores, strict=True))},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "added_tokens": [{"id": 1, "content": "</s>", "special": True}],
    }
    ours = open_vocabulary(write_files(tmp_path, tokenizer=spec))
    assert ours.encode("abc ab</s>") == [4, 5, 3, 1]
    prompt = ChatFormat(ours, "{{ messages[0].content }}</s>").prompt("a</s>")
    assert prompt.token_ids == [4, 9, 10, 11, 12, 1]


def test_llama2_pipeline_puts_a_space_after_each_added_token(tmp_path):
    spec = json.loads(shared("zoo", "llama", "hf", "tokenizer.json").read_text("utf-8"))
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, replace]
    spec |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    ours = Tokenizer.load(write_files(tmp_path, tokenizer=spec))
    expected = open_vocabulary(shared("zoo", "llama", "model.gguf"))
    for text in [" the end", "the</s>end <s> the"]:
        assert ours.encode(text) == expected.encode(text)
        assert ours.decode(ours.encode(text)) == text


def test_added_tokens_swallow_white_space_if_they_say_so(tmp_path):
    added = [
        {"id": 256, "content": "<a>", "lstrip": True},
        {"id": 257, "content": "<a>b", "rstrip": True},
    ]
    ours = Tokenizer.load(write_files(tmp_path, tokenizer=byte_level_json(added_tokens=added)))
    assert ours.encode("x <a> <a>b\n y") == [ord("x"), 256, 32, 257, ord("y")]


def test_long_text(tmp_path):
    text = "long é " * 5000
    assert Tokenizer.load(write_files(tmp_path, tokenizer=byte_level_json())).encode(text) == [
        *text.encode()
    ]


def test_exactly_one_bos(llama):
    hi = llama.tokens.index("▁Hi")
    assert llama.encode("Hi", bos=True) == llama.encode("<s>Hi", bos=True) == [1, hi]
    assert llama.encode("Hi") == [hi]
    for template in ("{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"):
        assert ChatFormat(llama, template).prompt("Hi").token_ids == [1, hi]
    assert vocabulary().encode("H", bos=True) == [ord("H")]  # this one expects none


def test_sentencepiece_spaces(llama):
    [day] = llama.encode("day")
    assert read(ReplyReader(llama), [day])[1] == " day"
    assert (
        read(ChatFormat(llama, "{{ messages[0].content }}").prompt("?").reader(), [day])[1] == "day"
    )
    text = "Hi"
    for _ in range(3):
        text = llama.decode(llama.encode(text))
    assert text == "Hi"


def test_phi3_markers_swallow_their_line_break():
    phi3 = open_vocabulary(shared("vocab", "ggml-vocab-phi-3.gguf"))
    assert phi3.encode("<|user|>\nHi<|end|>\n<|assistant|>\n") == [32010, 6324, 32007, 32001]
    assert phi3.end_tokens == {32000, 32007}


def test_end_tokens_come_from_every_file(tmp_path):
    write_files(
        tmp_path,
        tokenizer=byte_level_json(added_tokens=[{"id": 256, "content": "<e>", "special": True}]),
        config={"eos_token_id": 2, "text_config": {"eos_token_id": [3, 999]}},
        generation_config={"eos_token_id": [2, 7]},
        tokenizer_config={"eos_token": {"content": "<e>"}},
    )
    assert open_vocabulary(tmp_path).end_tokens == {2, 3, 7, 256}
    written = gguf_vocabulary(tokenizer_metadata(folder_checkpoint(tmp_path), 257))
    assert written.end_tokens == {2, 3, 7, 256}


def test_end_of_turn_tokens_of_a_gguf():
    ours = vocabulary(eot_token_id=9)
    ends = {ours.tokens[id] for id in ours.end_tokens}
    assert {ours.tokens[9], "</s>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|call|>"} <= ends
    assert not ends & {"<|end|>", "<|im_start|>"}  # gpt-oss goes on after <|end|>


def test_recommended_sampling(tmp_path):
    given = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None, "max_length": 9}
    checkpoint = folder_checkpoint(write_files(tmp_path, generation_config=given))
    assert recommended_sampling(checkpoint) == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    keys = {"general.sampling.temp": 0.6000000238418579, "general.sampling.top_k": 20}
    as_gguf = dataclasses.replace(checkpoint, format="gguf", metadata=keys)
    assert recommended_sampling(as_gguf) == {"temperature": 0.6, "top_k": 20}
    write_files(tmp_path, generation_config={"do_sample": False, "temperature": 0.6})
    assert recommended_sampling(checkpoint) == {"temperature": 0.0}


def test_bad_input():
    for id in (-1, 10**6, 1.5, "a"):
        with pytest.raises(RequestError, match="out of range"):
            vocabulary().decode([id])
    for text, cause in [("a\ud800", "not valid Unicode"), (b"a", "must be a string")]:
        with pytest.raises(RequestError, match=cause):
            vocabulary().encode(text)


@pytest.mark.parametrize("model", ["~no-such-user/model", f"/{'x' * 300}/tokenizer.json", None])
def test_a_bad_path(model):
    with pytest.raises((ModelError, RequestError), match="hub id"):
        Tokenizer.load(model)


def damaged(value, rng):
    """`value`, with one part of it missing or replaced."""
    if isinstance(value, dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value))
        rest = {k: v for k, v in value.items() if k != key}
        return rest if rng.random() < 0.2 else rest | {key: damaged(value[key], rng)}
    return rng.choice([None, -1, 2**40, 1.5, "", "x", [], [1], ["x"], [None], {}, {"type": 1}])


def test_damaged_files_load_or_raise_our_error(tmp_path):
    rng, refused = random.Random(0), 0
    keys = metadata([*BYTES, "<s>"], [1] * 256 + [3], pre="gpt-2", merges=["a b"], bos_token_id=256)
    keys |= {"tokenizer.ggml.scores": [0.0] * 257, "tokenizer.ggml.unknown_token_id": 0}
    entry = {"id": 256, "content": "<s>", "special": True}
    files = {
        "tokenizer": byte_level_json(added_tokens=[entry]),
        "tokenizer_config": {"bos_token": "<s>", "added_tokens_decoder": {"256": entry}},
        "config": {"eos_token_id": 256, "text_config": {}},
    }
    for round in range(400):
        checkpoint = folder_checkpoint(tmp_path)
        if round % 2:
            write_files(
                tmp_path,
                **{n: damaged(v, rng) if rng.random() < 0.4 else v for n, v in files.items()},
            )
        else:
            kind = {"tokenizer.ggml.model": rng.choice(["gpt2", "llama", "gemma4", "t5"])}
            checkpoint = Checkpoint("model", "gguf", tmp_path, damaged(keys | kind, rng), {})
        try:
            ours = load_vocabulary(checkpoint)
            assert isinstance(ours.decode(ours.encode("ab <s>é", bos=True)), str)
        except ForwardPassError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 50 < refused < 400


def test_damaged_tokenizer_model(tmp_path):
    whole = tiny.sentencepiece_model()
    for data in (b"", whole[:1001], b"<html>", b"\xff" * 100, b"IQ== 0\nIg== 1\n"):
        (tmp_path / "tokenizer.model").write_bytes(data)
        with pytest.raises(ModelError):
            Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\n\0" * 600_000, "too many fields"), (bytes(17 << 20), "more than 16 MiB")],
    ids=["pieces", "bytes"],
)
def test_an_oversized_tokenizer_model_is_refused(tmp_path, data, cause):
    (tmp_path / "tokenizer.model").write_bytes(data)
    with pytest.raises(ModelError, match=cause):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(("count", "kind"), [(600_000, 1), (140_000, 3)])
def test_an_oversized_gguf_vocabulary_is_refused(tmp_path, count, kind):
    keys = metadata(["a"] * count, [kind] * count, model="gpt2", pre="gpt-2", merges=["a a"])
    with pytest.raises(ModelError, match="too many"):
        load_vocabulary(Checkpoint("model", "gguf", tmp_path, keys, {}))


@pytest.mark.parametrize("others", ["", "0123456789ABCDEF"])  # many starts share one pattern
def test_added_tokens_are_found_as_a_plain_search_finds_them(others):
    rng, letters = random.Random(0), "ab]^-\\\n<"
    for _ in range(300):
        texts = {
            "".join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 5))
        }.union(others)
        text = "".join(rng.choices(letters, k=40))
        longest_first = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
        parts = AddedTokens(AddedToken(0, each, True) for each in texts).split(text)
        found = [part.text for part in parts if isinstance(part, AddedToken)]
        assert found == re.findall(longest_first, text)


def test_a_folder_with_only_a_list_of_pieces(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", ",", "open"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces) + "\n")
    assert Tokenizer.load(tmp_path).encode("Cafés, [MASK] shut", bos=True) == [2, 5, 6, 7, 4, 1]
