import io
import json

import pytest

from pagedkv.commands.prompt_file import read_records
from pagedkv.errors import InvalidArgumentError

PROMPTS = ["  café 🙂 ", "a\u2028b\x0cc", "007"]
JSON_LINES = ['{"prompt": "  café 🙂 "}', '"a\u2028b\\fc"', ' {"prompt": "007"} ']


def read(tmp_path, name, data, file_format=None):
    (tmp_path / name).write_bytes(data)
    records = read_records(str(tmp_path / name), file_format)
    return [record.fields["prompt"] for record in records]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n \t\n\n", "\n\ufeff"])
def test_encodings_line_ends_and_blank_lines(tmp_path, encoding, line_end):
    for name, lines in [("a.txt", PROMPTS), ("a.jsonl", JSON_LINES)]:
        for end in ("", line_end, line_end + "\x1a"):
            assert read(tmp_path, name, (line_end.join(lines) + end).encode(encoding)) == PROMPTS


def test_the_format_follows_the_flag_then_the_name_then_the_first_line(tmp_path, monkeypatch):
    line = '{"prompt": "a"}'
    assert read(tmp_path, "a.txt", line.encode()) == [line]
    assert read(tmp_path, "a.txt", line.encode(), "jsonl") == ["a"]
    assert read(tmp_path, "a.JSONL", b'"a"') == ["a"]
    assert read(tmp_path, "a", b"{name} said") == ["{name} said"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line.encode())))
    assert read_records("-", None) == [("standard input, line 1", {"prompt": "a"})]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
def test_a_table_is_text_with_a_warning(tmp_path, capsys, name):
    assert read(tmp_path, name, b"id,prompt\n1,a", "text") == ["id,prompt", "1,a"]
    assert capsys.readouterr().err == ""
    assert read(tmp_path, name, b"id,prompt\n1,a") == ["id,prompt", "1,a"]
    assert f"{name} is not read as a table" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.json", "a"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_document_holds_the_prompts(tmp_path, name, indent):
    objects = [{"prompt": prompt} for prompt in PROMPTS]
    for document, expected in [(PROMPTS, PROMPTS), (objects, PROMPTS), (objects[0], PROMPTS[:1])]:
        assert read(tmp_path, name, json.dumps(document, indent=indent).encode()) == expected


@pytest.mark.parametrize("text", ["[INST] Hi", "[1]", "[]", '["Hi"] she said', '["a"]\n["b"]'])
def test_text_may_start_with_a_bracket(tmp_path, text):
    assert read(tmp_path, "a", text.encode()) == text.split("\n")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"\n \n", "no prompts"),
        ("a.txt", "a\r\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "NUL"),
        ("a.jsonl", b'"a"\n\n{"prompt": }', "line 3, column 12"),
        ("a.jsonl", b'"a"\n["b"]', "line 2: a prompt must be"),
        ("a.json", b'["a", 1]', "entry 1: a prompt must be"),
        ("a.jsonl", b'"a"\n{"prompt": "b", "prompt": "c"}', "line 2: .*'prompt' twice"),
        ("a.json", b'[\n{"n": 1, "n": 2}]', "a.json: .*'n' twice"),
        ("a.json", b"[]", "no prompts"),
        ("a", b'[\r  "a"\r  "b"\r]', "line 3, column 3: .*one JSON array"),
        ("a.jsonl", b"[" * 100_000, "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, data, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, name, data)
