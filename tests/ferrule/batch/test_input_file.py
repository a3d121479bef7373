"""Tests of reading a batch's input, as people save it and with their mistakes."""

import codecs
import gzip
import json
import os
import tracemalloc

import pytest

from ferrule.batch.errors import BatchFileError
from ferrule.batch.input_file import open_input
from ferrule.batch.request_line import parse_line
from tests.ferrule.batch.files import encode, request

REQUESTS = [request("a", prompt="Grüße\u2028"), request(7, prompt="Hi", stream=False)]
CLEAN = encode(*REQUESTS)


@pytest.fixture
def read(tmp_path):
    def read_lines(content, max_line_bytes=2**20):
        (tmp_path / "in").write_bytes(content)
        with open_input(str(tmp_path / "in"), max_line_bytes) as source:
            return [line for _, line in source.lines()]

    return read_lines


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        b"\n \t\r\n" + CLEAN.replace(b"\n", b"  \n\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b'"POST"', b'"post "').replace(b'"/v1/completions"', b'"V1/Completions/"'),
        CLEAN.replace(b'"method": "POST"', b'"note": 1'),
        CLEAN.replace(b'"/v1/completions"', b'"http://localhost:8000/v1/completions?x=1"'),
        encode(*(json.dumps(each, ensure_ascii=False).encode() for each in REQUESTS)),
        encode(REQUESTS[0], request(7, stream=False, prompt="Hi")),
    ],
)
def test_another_spelling_of_a_file_gives_the_same_requests(read, content):
    lines = read(content)
    assert [(line.custom_id, line.path, json.loads(line.body)) for line in lines] == [
        (each["custom_id"], each["url"], each["body"]) for each in REQUESTS
    ]
    assert [line.digest() for line in lines] == [line.digest() for line in read(CLEAN)]


def test_the_order_of_a_schemas_properties_is_kept(read):
    (line,) = read(encode(request("a", schema={"z": 1, "a": 2})))
    assert line.body == b'{"schema":{"z":1,"a":2}}'


@pytest.mark.parametrize(
    ("bad", "custom_id", "code", "message"),
    [
        (b'{"custom_id": "x" "url"', None, "invalid_json_line", "delimiter at column 19"),
        (b"[1, 2]", None, "invalid_json_line", "must be a JSON object"),
        (b"[" * 5000, None, "invalid_json_line", "too deep"),
        (b"1" * 5000, None, "invalid_json_line", "too long a number"),
        (b'{"custom_id": "caf\xe9"}', None, "invalid_encoding", "byte 19 is not valid UTF-8"),
        (request("x", prompt="a" * 300_000), None, "line_too_long", "--max-body-bytes"),
        (request(None), None, "invalid_custom_id", "custom_id:"),
        (request(""), None, "invalid_custom_id", "custom_id:"),
        (request(True), None, "invalid_custom_id", "custom_id:"),
        (request("x") | {"method": "GET"}, "x", "invalid_method", "POST"),
        (request("x", None), "x", "invalid_url", "url:"),
        (request("x", "http://[/"), "x", "invalid_url", "url:"),
        (request("x") | {"body": "{}"}, "x", "invalid_body", "JSON object"),
        (request("x", stream=True), "x", "invalid_body", "cannot stream"),
        (request("x", stream="True"), "x", "invalid_body", "cannot stream"),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_bad_line_gets_an_error_and_the_next_is_read(read, bad, custom_id, code, message):
    line, after = read(encode(b"", bad, request("after")), max_line_bytes=5000)
    assert (line.number, line.custom_id, line.error.code) == (2, custom_id, code)
    assert message in line.error.message
    assert (after.number, after.custom_id, after.error) == (3, "after", None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(REQUESTS).encode(), "is a JSON array"),
        (codecs.BOM_UTF8 + json.dumps(REQUESTS, indent=2).encode() + b"\r\n", "is a JSON array"),
        (json.dumps(REQUESTS[0], indent=2).encode(), "over several lines"),
        (CLEAN.decode().encode("utf-16"), "is in UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "is in UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "CR alone"),
        (gzip.compress(CLEAN, mtime=0), "is compressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_in_another_format_is_refused_by_name(read, content, cause):
    with pytest.raises(BatchFileError, match=cause):
        read(content)


def test_a_line_that_is_too_long_is_never_held(read):
    content = encode(b"x" * 2**23)
    tracemalloc.start()
    try:
        read(content, max_line_bytes=100)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_pipe_can_be_read_twice():
    reader, writer = os.pipe()
    os.write(writer, CLEAN)
    os.close(writer)
    with open(reader), open_input(f"/dev/fd/{reader}", 1000) as source:
        _, (offset, line) = source.lines()
        assert source.read_again(offset, line.number, line.digest()) == line


def test_a_deep_line_reads_the_same_at_any_depth_of_the_stack():
    def digest(content, frames):
        return digest(content, frames - 1) if frames else parse_line(1, content).digest()

    for depth in range(50, 1000, 50):
        content = encode(request("a", x="nested")).replace(b'"nested"', b"[" * depth + b"]" * depth)
        assert digest(content, 0) == digest(content, 100)


def test_an_edit_during_the_run_is_noticed(tmp_path):
    (path := tmp_path / "in").write_bytes(CLEAN + b"\n" * 2**14)
    with open_input(str(path), 1000) as source:
        _, (offset, line) = source.lines()
        path.write_bytes(CLEAN.replace(b"Hi", b"Ho"))
        with pytest.raises(BatchFileError, match="changed during the run, at line 2"):
            source.read_again(offset, line.number, line.digest())
