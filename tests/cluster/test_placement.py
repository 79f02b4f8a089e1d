import json

import pytest

from forwardpass import ForwardPassError
from forwardpass.cluster.affinity import conversation_of
from forwardpass.cluster.connection import _with_absolute_paths, divide


@pytest.mark.parametrize(
    ("cpus", "replicas", "threads", "expected"),
    [
        ([8], None, None, (1, 8)),
        ([0, 8, 16], None, None, (2, 8)),
        ([8, 16], 3, None, (3, 8)),
        ([8, 16], 4, None, (4, 5)),
        ([8, 16], None, 6, (3, 6)),
        ([8, 16], 1, 2, (1, 2)),
    ],
)
def test_the_cpus_are_divided_among_the_replicas(cpus, replicas, threads, expected):
    assert divide(cpus, replicas, threads) == expected


@pytest.mark.parametrize("asked", [([2, 2], 1, 3), ([1, 1], 3, None), ([0], None, None)])
def test_what_cannot_fit_is_refused(asked):
    with pytest.raises(ForwardPassError, match="do not fit"):
        divide(*asked)


@pytest.mark.parametrize("name", ["auto", "ngram", "mtp", "q4_0", "small.gguf"])
def test_workers_find_the_files_and_take_no_named_draft_for_one(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model": name, "mmproj": name, "lora": {"a": name}, "draft": name}
    assert _with_absolute_paths(settings) == settings
    (tmp_path / name).touch()
    path = str(tmp_path / name)
    draft = path if name in ("q4_0", "small.gguf") else name
    expected = {"model": path, "mmproj": path, "lora": {"a": path}, "draft": draft}
    assert _with_absolute_paths(settings) == expected


def key(**body):
    return conversation_of(json.dumps(body).encode())


def test_later_turns_keep_the_key_and_other_conversations_get_another():
    system, user = {"role": "system", "content": "Rules"}, {"role": "user", "content": "Hi"}
    later = [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "More"}]
    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}]}
    assert key(messages=[system, marked]) == key(messages=[system, user, *later], seed=2)
    assert key(input="Hi") == key(input=[user, *later])
    assert key(prompt="a" * 2000) == key(prompt="a" * 2000 + "b") != key(prompt="b")
    assert key(messages=[system, user]) != key(messages=[system, later[1]])
    assert key(system="A", messages=[user]) != key(system="B", messages=[user])


@pytest.mark.parametrize("body", [b"", b"[1]", b"{", b'{"messages": 5}'])
def test_a_request_with_no_conversation_may_go_anywhere(body):
    assert conversation_of(body) == ""
