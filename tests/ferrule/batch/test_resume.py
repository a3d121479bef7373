"""Tests of what a run does with the output that an earlier one left. No engine is started."""

import json
import os
import shutil
from contextlib import closing, contextmanager

import pytest

from ferrule.batch.errors import BatchFileError
from ferrule.batch.fingerprint import model_fingerprint
from ferrule.batch.index import build_index
from ferrule.batch.input_file import open_input
from ferrule.batch.output_file import OutputFile
from ferrule.batch.request_line import LineError, parse_line
from ferrule.batch.result_line import Outcome, encode_result
from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.options import TextOptions
from tests.ferrule.batch.files import encode, request

A, B, C = map(request, "abc")


def result(line, model="m1", error=None, text="Grüße\u2028"):
    body = json.dumps({"text": text}, ensure_ascii=False).encode()
    return encode_result(parse_line(1, encode(line)), model, Outcome(200, body, error))


def failure(line):
    return result(line, error=LineError("server_error", "it broke"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def index_of(tmp_path, out):
    @contextmanager
    def build(requests, earlier):
        (tmp_path / "in").write_bytes(encode(*requests))
        out.write_bytes(earlier)
        with (
            open_input(str(tmp_path / "in"), 2**20) as source,
            closing(OutputFile(str(out))) as output,
            build_index(source, output) as index,
        ):
            yield index

    return build


def pending(index):
    index.prune_output()
    lines = list(index.pending_lines())
    assert len(lines) == index.count_pending()
    return [line.custom_id for line in lines]


def test_a_cut_at_any_byte_loses_only_the_line_that_it_tears(index_of, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # hundreds of them can take seconds
    first, second = result(B), result(A)
    for cut in range(len(first + second) + 1):
        num_whole = (cut >= len(first) - 1) + (cut >= len(first + second) - 1)
        with index_of([A, B], (first + second)[:cut]) as index:
            assert pending(index) == ["a", "b"][: 2 - num_whole]
        assert out.read_bytes() == b"".join([first, second][:num_whole])


def test_zeros_that_a_power_cut_left_are_removed(index_of, out):
    with index_of([A, B], (kept := result(A)) + b'{"id' + b"\0" * 4096) as index:
        assert pending(index) == ["b"]
    assert out.read_bytes() == kept


def test_failed_lines_run_again_and_results_stay_as_they_are(index_of, out, tmp_path):
    out.symlink_to(tmp_path / "target")
    out.touch(0o640)
    (tmp_path / ".target.ferrule-copy").write_text("left by a kill")
    kept = result(B, text="x" * 2**17)
    with index_of([C, B, A], failure(A) + kept + failure(C)) as index:
        assert pending(index) == ["c", "a"]
        with pytest.raises(BatchFileError, match="being written by another"):
            OutputFile(str(out))
    assert (out.read_bytes(), out.is_symlink(), out.stat().st_mode & 0o777) == (kept, True, 0o640)
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "target"]


def test_a_copy_that_fails_leaves_the_output_whole(index_of, out, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", no_space)
    earlier = failure(A) + result(B)
    with index_of([A, B], earlier) as index, pytest.raises(BatchFileError, match="No space"):
        index.prune_output()
    assert (out.read_bytes(), sorted(os.listdir(tmp_path))) == (earlier, ["in", "out"])


@pytest.mark.parametrize("saved", [None, b"an editor's copy"])
def test_an_output_that_is_removed_or_replaced_stops_the_run(out, saved):
    with closing(OutputFile(str(out))) as output:
        out.unlink()
        if saved:
            out.write_bytes(saved)
        with pytest.raises(BatchFileError, match="replaced or removed during the run"):
            output.append(result(A))
        with pytest.raises(BatchFileError, match="replaced or removed during the run"):
            output.keep_only([], are_a_prefix=False)
    assert (out.read_bytes() if out.exists() else None) == saved


def test_a_repeated_id_fails_and_the_first_keeps_its_result(index_of):
    with index_of([A, request(1), request("1"), request("a", prompt="2")], result(A)) as index:
        assert index.describe_stale("m1") is None
        assert pending(index) == [1, "1", None]
        *_, repeat = index.pending_lines()
    assert (repeat.number, repeat.error.message) == (4, 'custom_id: "a" is already used by line 1')


@pytest.mark.parametrize(
    ("stale", "reason"),
    [
        (result(request("b", prompt="old")), 'for "b" answers an earlier version of line 2'),
        (result(B | {"url": "/tokenize"}), 'for "b" answers an earlier version of line 2'),
        (result(B, model="m2"), 'for "b" was made by another model'),
        (result(C), 'for "c" has no request'),
    ],
    ids=["body", "url", "model", "removed"],
)
def test_a_stale_result_is_named_and_can_be_dropped(index_of, out, stale, reason):
    with index_of([A, B], stale + (kept := result(A))) as index:
        assert f"a stale result: the one {reason}" in index.describe_stale("m1")
        index.forget_stale("m1")
        assert pending(index) == ["b"]
    assert out.read_bytes() == kept


@pytest.mark.parametrize(
    ("earlier", "reason"),
    [
        (b"my notes", "line 1 is not a result"),
        (b"\0" * 100, "line 1 is not a result"),
        (b" " * 2**17 + b"x", "is not a result"),
        (encode(A), "line 1 is not a result"),
        (encode({"id": "batch_req_1", "custom_id": "a", "error": None}), "is not a result"),
        (result(A) + b"a note", "line 2 is not a result"),
        (result(A)[:50] + b"\n" + result(B), "line 1 is not a result"),
        (result(A).replace(b"ferrule1_", b"ferrule2_"), "another version of Ferrule"),
        (result(A) * 2, "lines 1 and 2 of .* both answer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_no_run_wrote_is_left_alone(index_of, out, earlier, reason):
    with pytest.raises(BatchFileError, match=reason), index_of([A, B], earlier):
        pass
    assert out.read_bytes() == earlier


def test_a_line_is_one_line_to_any_reader():
    (line,) = result(request("a\u2028\ud800")).decode().splitlines()
    assert json.loads(line)["custom_id"] == "a\u2028\ud800"


def test_the_format_changes_only_with_its_version():
    assert json.loads(result(A))["id"] == "batch_req_ferrule1_m1_b01d81accfb2dbba9fc27daa"


def test_the_fingerprint_follows_the_weights_and_the_flags_that_change_replies(
    tiny_llama, tmp_path
):
    def fingerprint(folder, text=(), **flags):
        options = EngineOptions(model=str(folder), **flags)
        return model_fingerprint(options, resolve_config(options), TextOptions(**dict(text)))

    copy, original = shutil.copytree(tiny_llama, tmp_path / "copy"), fingerprint(tiny_llama)
    assert fingerprint(copy, {"grammar_timeout": 9}, max_model_len=9, max_num_seqs=1) == original
    others = [fingerprint(copy, dtype="float16"), fingerprint(copy, load_format="dummy")]
    for template in "ab":
        (tmp_path / "template").write_text(template)
        others.append(fingerprint(copy, {"chat_template": str(tmp_path / "template")}))
    weights = (copy / "model.safetensors").read_bytes()
    tuned = len(weights) // 50
    (copy / "model.safetensors").write_bytes(weights[:-tuned] + bytes(tuned))
    assert len({original, *others, fingerprint(copy)}) == 6
