"""Tokenizers, chat templates and `npuc generate`, on a model whose tokens are bytes."""

import io
import json
from pathlib import Path
from typing import Any

import pytest
from byte_model import END, START, TEMPLATE, configure, write_byte_model
from safetensors.numpy import save_file
from variants import drawn_tensors

import npuc as npu
from npuc.cli import main
from npuc.models import Tokenizer


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_byte_model(tmp_path)


def test_a_chat_follows_its_template_and_a_message_stays_text(folder: Path) -> None:
    tokenizer = Tokenizer(folder)
    ids = tokenizer.chat([{"role": "user", "content": "{{ 7 * 7 }} <b>"}])
    assert tokenizer.decode(ids) == "user:{{ 7 * 7 }} <b>assistant:"
    assert (ids.count(START), ids.count(END), tokenizer.end_token) == (0, 1, END)
    assert tokenizer.encode("plain")[0] == START


def test_a_template_is_found_wherever_it_is_kept(folder: Path) -> None:
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": "listed"}]
    configure(folder, chat_template=named)
    assert Tokenizer(folder).chat_template == "listed"
    (folder / "chat_template.jinja").write_text("in a file", encoding="utf-8-sig")
    assert Tokenizer(folder).chat_template == "in a file"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails(folder: Path, template: str | None, words: str) -> None:
    configure(folder, chat_template=template)
    with pytest.raises(npu.NpuError, match=words):
        Tokenizer(folder).chat([{"role": "user", "content": "Hi"}])


def test_streamed_text_keeps_characters_whole(folder: Path) -> None:
    tokenizer = Tokenizer(folder)
    ids, after = tokenizer.encode("ü東🙂!", add_special_tokens=False), tokenizer.encode("é")
    assert list(tokenizer.stream(ids, after)) == ["ü", "東", "🙂", "!"]
    assert "".join(tokenizer.stream(ids[:3], after)) == "ü\N{REPLACEMENT CHARACTER}"


def test_generate_prints_the_text_apart_from_the_profile(
    folder: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    save_file(drawn_tensors(folder), folder / "model.safetensors")
    tokenizer, model = Tokenizer(folder), npu.models.load(folder)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    tokens = model.generate(tokenizer.chat(messages), 4)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[3]}))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    assert main(["generate", str(folder), "-", "--system", "Be brief", "--check"]) == 0
    out, err = capsys.readouterr()
    assert out == tokenizer.decode(tokens[:3]) + "\n"
    assert "packing weights: 12 of 12" in err
    assert "per token, over 3" in err
    assert "check passed" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([""], "the prompt is empty"),
        (["\udcff"], "not valid text"),
        (["Hi", "--raw", "--system", "x"], "--system"),
        (["Hi", "--top-p", "2"], "top_p"),
        (["Hi", "--weights", "q2"], "weights must be one of"),
        (["Hi"], "has no model.safetensors"),
    ],
)
def test_generate_refuses_in_a_line(
    folder: Path, capsys: pytest.CaptureFixture[str], arguments: list[str], words: str
) -> None:
    assert main(["generate", str(folder), *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert words in err


MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


def test_a_generation_block_changes_no_text(folder: Path) -> None:
    expected = Tokenizer(folder).chat(MESSAGES)
    marked = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )
    configure(folder, chat_template=marked, eos_token="</s>")
    assert Tokenizer(folder).chat(MESSAGES) == expected


def test_a_template_in_any_encoding_is_the_clean_one_or_an_error(folder: Path) -> None:
    expected, path = Tokenizer(folder).chat(MESSAGES), folder / "chat_template.jinja"
    for data in (TEMPLATE.encode("utf-16"), TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")):
        path.write_bytes(data)
        assert Tokenizer(folder).chat(MESSAGES) == expected
    for data in (TEMPLATE.encode("utf-16-le"), f"é{TEMPLATE}".encode("cp1252")):
        path.write_bytes(data)
        with pytest.raises(npu.NpuError, match=r"chat_template\.jinja:1: this is not UTF-8"):
            Tokenizer(folder)


@pytest.mark.parametrize("messages", ["Hi", [], ["Hi"], [{"role": "user", "text": "Hi"}]], ids=str)
def test_a_message_that_a_template_would_drop_is_refused(folder: Path, messages: Any) -> None:
    with pytest.raises(npu.NpuError, match=r"a chat is a list|a role and a content"):
        Tokenizer(folder).chat(messages)


def test_a_stop_string_is_found_across_tokens_and_its_start_is_held_back(folder: Path) -> None:
    tokenizer = Tokenizer(folder)
    ids = tokenizer.encode("aab abé ab", add_special_tokens=False)
    assert list(tokenizer.stream(ids, stop=["abé", "zz"])) == ["a", "ab "]
    assert "".join(tokenizer.stream(ids, stop="abc")) == "aab abé ab"
    with pytest.raises(npu.NpuError, match="not empty"):
        list(tokenizer.stream(ids, stop=[""]))


def test_tools_reach_the_template_or_are_refused(folder: Path) -> None:
    messages, tools = [{"role": "user", "content": "hi"}], [{"name": "<f>"}]
    with pytest.raises(npu.NpuError, match="does not take tools"):
        Tokenizer(folder).chat(messages, tools)
    named = [
        {"name": "default", "template": "x"},
        {"name": "tool_use", "template": "{{ tools | tojson }}"},
    ]
    configure(folder, chat_template=named)
    tokenizer = Tokenizer(folder)
    assert tokenizer.decode(tokenizer.chat(messages, tools)) == '[{"name": "<f>"}]'
