"""Streaming a choice's text: incremental decoding and stop strings."""

from itertools import pairwise

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from ferrule.core.config import EngineOptions
from ferrule.core.request import RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.choice_processor import ChoiceProcessor
from ferrule.frontend.delta import Delta
from ferrule.frontend.detokenizer import IncrementalDetokenizer
from ferrule.frontend.stops import StopMatcher, StopPrefix, Stops
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tokenizer_loader import load_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def processor(tokenizer, prompt, params):
    return ChoiceProcessor(tokenizer, prompt, params, Stops(params, tokenizer), ResponseStructure())


def stream(tokenizer, token_ids, *, prompt=(), ending="length", **params):
    """Feeds the tokens one at a time until the sequence ends, and returns the deltas."""
    output = processor(tokenizer, prompt, SamplingParams(**params))
    deltas = []
    for position, token_id in enumerate(token_ids, 1):
        reason = ending if position == len(token_ids) else None
        deltas.append(output.feed(RequestUpdate(0, [token_id], reason)))
        if deltas[-1].finish_reason:
            break
    return deltas


def texts(deltas):
    return [delta.text for delta in deltas]


@pytest.fixture(scope="module")
def ids(byte_tokenizer):
    return lambda text: byte_tokenizer.encode(text).token_ids


@pytest.mark.slow
def test_gpt2_holds_half_an_emoji_back():
    gpt2 = load_tokenizer(EngineOptions(model="openai-community/gpt2"))
    assert texts(stream(gpt2, [47249, 222])) == ["", "😀"]
    assert texts(stream(gpt2, [47249])) == [""]
    assert texts(stream(gpt2, [30325])) == [" "]  # a space and three bytes of an emoji
    assert texts(stream(gpt2, [222], prompt=[15496, 47249])) == ["😀"]


@pytest.mark.slow
def test_sentencepiece_words_keep_their_spaces_the_first_too():
    t5 = load_tokenizer(EngineOptions(model="google-t5/t5-small"))
    prompt, rest = (
        t5.encode(text, add_special_tokens=False).token_ids
        for text in ("Hello", "wide unbelievably world, again")
    )
    assert "".join(texts(stream(t5, rest, prompt=prompt))) == " wide unbelievably world, again"


def tokenizer_with(pieces, decoder):
    """Builds a tokenizer with these pieces and SentencePiece's byte fallback."""
    pieces = [*pieces, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "h")] if "▁h" in pieces else []
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(decoder)
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.fixture(scope="module")
def llama_2():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return tokenizer_with(["▁", "h", "i", "▁h", "▁\ufffd"], [*steps, decoders.Strip(left=1)])


def decoded(tokenizer, tokens, **options):
    """Returns the text that each of these tokens adds."""
    detokenizer = IncrementalDetokenizer(tokenizer, skip_special_tokens=True, **options)
    return list(map(detokenizer.add, tokenizer.source.convert_tokens_to_ids(tokens)))


def test_llama_2_style_spaces_and_byte_fallback(llama_2):
    deltas = stream(llama_2, llama_2.encode(" hi é\n").token_ids)
    assert texts(deltas) == [" h", "i", " ", "", "é", "\n"]


def test_only_the_first_space_of_a_text_is_dropped(llama_2):
    assert decoded(llama_2, ["▁h", "▁h"], starts_text=True) == ["h", " h"]
    assert decoded(llama_2, ["▁", "▁h"], starts_text=True) == ["", " h"]
    assert decoded(llama_2, ["<0xC3>", "<0xA9>", "▁h"], starts_text=True) == ["", "é", " h"]


def test_invalid_bytes_are_replaced_at_once_and_spare_their_neighbours(llama_2):
    tokens = ["<0x0A>", "<0xC3>", "▁h", "▁\ufffd", *["<0x80>"] * 100]
    assert decoded(llama_2, tokens) == ["\n", "", "\ufffd h", " \ufffd", *"\ufffd" * 100]


def test_a_decoder_may_depend_on_the_token_before():
    tokenizer = tokenizer_with(["a", "b</w>", "c"], [decoders.BPEDecoder("</w>")])
    assert "".join(decoded(tokenizer, ["a", "b</w>", "c"])) == "ab c"


def test_a_decoder_that_rewrites_sent_text_does_not_fail_the_request():
    tokenizer = tokenizer_with(["a", "b", "c"], [decoders.Fuse(), decoders.Replace("bc", "xyz")])
    assert decoded(tokenizer, ["b", "c", "b"]) == ["b", "c", "b"]


@seeded
@given(token_ids=st.lists(st.integers(0, 265)), skip=st.booleans())
def test_any_tokens_stream_as_the_tokenizer_decodes_them(byte_tokenizer, ids, token_ids, skip):
    token_ids += ids(".")  # or an unfinished last character would be dropped
    streamed = "".join(texts(stream(byte_tokenizer, token_ids, skip_special_tokens=skip)))
    assert streamed == byte_tokenizer.source.decode(token_ids, skip_special_tokens=skip)


@seeded
@given(
    pieces=st.lists(st.text("ab", max_size=4), min_size=2),
    stops=st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=6),
    keep_match=st.booleans(),
)
def test_no_split_changes_where_the_text_stops(pieces, stops, keep_match):
    expected = whole = "".join(pieces)
    expected_stop = None
    for end in range(len(whole) + 1):
        if ending_here := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected_stop = max(ending_here, key=len)
            expected = whole[: end if keep_match else end - len(expected_stop)]
            break

    matcher, sent, stop = StopMatcher(StopPrefix(stops), keep_match=keep_match), "", None
    while pieces and stop is None:
        text, stop = matcher.add(pieces.pop(0))
        sent += text
    assert (sent + matcher.flush(), stop) == (expected, expected_stop)


def test_only_what_may_become_a_stop_is_held_and_it_is_flushed_at_the_end(byte_tokenizer, ids):
    deltas = stream(byte_tokenizer, ids("aENbEN"), stop="END")
    assert texts(deltas) == ["a", "", "", "ENb", "", "EN"]
    assert deltas[-1].finish_reason == "length"


def test_a_stop_string_drops_the_rest_of_its_update(byte_tokenizer, ids):
    token_ids = ids("abcdef")
    logprobs = [TokenLogprobs(token_id, -1.0, 1, [], []) for token_id in token_ids]
    output = processor(byte_tokenizer, [], SamplingParams(stop=["abcde", "cd"]))
    delta = output.feed(RequestUpdate(0, token_ids, "length", logprobs=logprobs))
    assert (delta.text, delta.finish_reason, delta.stop_reason) == ("ab", "stop", "cd")
    assert (delta.token_ids, delta.logprobs) == (token_ids[:4], logprobs[:4])


def test_stop_strings_wait_for_min_tokens_and_ignore_the_prompt(byte_tokenizer, ids):
    assert "".join(texts(stream(byte_tokenizer, ids("a.b.c"), stop=".", min_tokens=2))) == "a.b"
    assert "".join(texts(stream(byte_tokenizer, ids("bc"), prompt=ids("a"), stop="ab"))) == "bc"


@pytest.mark.parametrize(("stop_id", "spelling"), [(0, "<pad>"), (3, "!")])
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_token_is_counted_but_not_spelled(byte_tokenizer, ids, stop_id, spelling, keep):
    *_, last = stream(
        byte_tokenizer,
        [*ids("a"), stop_id],
        ending="stop",
        stop_token_ids=[stop_id],
        skip_special_tokens=False,
        include_stop_str_in_output=keep,
    )
    assert (last.text, last.token_ids, last.stop_reason) == (spelling * keep, [stop_id], stop_id)


@seeded
@given(
    text=st.text("ab é😀", min_size=1),
    stops=st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3),
    cuts=st.sets(st.integers(1, 40)),
    min_tokens=st.integers(0, 4),
    keep=st.booleans(),
)
def test_no_grouping_of_tokens_makes_a_stream_differ_from_the_whole(
    byte_tokenizer, ids, text, stops, cuts, min_tokens, keep
):
    token_ids = ids(text)
    params = SamplingParams(stop=stops, min_tokens=min_tokens, include_stop_str_in_output=keep)
    whole = processor(byte_tokenizer, [], params).feed(RequestUpdate(0, token_ids, "length"))

    output, joined = processor(byte_tokenizer, [], params), Delta(0)
    ends = [*sorted(cut for cut in cuts if cut < len(token_ids)), len(token_ids)]
    for start, end in pairwise([0, *ends]):
        if joined.finish_reason is None:
            reason = "length" if end == len(token_ids) else None
            joined.extend(output.feed(RequestUpdate(0, token_ids[start:end], reason)))
    assert joined == whole
    assert text.startswith(whole.text)
