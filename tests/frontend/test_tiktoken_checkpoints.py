"""Kimi's and Mistral's tokenizers, whose vocabularies are tiktoken's kind, against tiktoken."""

import base64
import json
import random
import shutil
from importlib.util import find_spec

import pytest
import tiktoken
import tokenizers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.convert_slow_tokenizer import TikTokenConverter

from ferrule import LLM, SamplingParams
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.frontend.tokenizer_loader import load_tokenizer
from ferrule.sampling_params import StructuredOutputsParams
from tests.frontend.checkpoint.helpers import edit
from tests.support.fake_hub import hub  # noqa: F401
from tests.support.scripted_chat import render

KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"中文々のaBé\u0301127 \t\n\u3000/.。😀", "'s", "'LL", "  ", "\r\n"]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(PIECES, k=40)) for _ in range(200)]
# Any two pieces merge, so a split that is missing or out of place changes the ids.
_TOKENS = [bytes([byte]) for byte in range(256)]
for _text in (*PIECES, *(a + b for a in PIECES for b in PIECES)):
    _TOKENS += [_text.encode()[:end] for end in range(2, len(_text.encode()) + 1)]
RANKS = {token: rank for rank, token in enumerate(dict.fromkeys(_TOKENS))}
ADDED = {
    text: len(RANKS) + offset
    for text, offset in {"[BOS]": 0, "[EOS]": 1, "<|im_user|>": 3, "<think>": 9}.items()
}
KIMI = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=RANKS, special_tokens=ADDED)
HELLO = [{"role": "user", "content": "中文 aB"}]


def load(model):
    return load_tokenizer(EngineOptions(model=str(model)))


def b64(token):
    return base64.b64encode(token).decode()


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A checkpoint without a tokenizer."""
    ignored = shutil.ignore_patterns("token*", "*.jinja")
    return shutil.copytree(tiny_llama, tmp_path / "model", ignore=ignored)


def save_kimi(folder):
    (folder / "tiktoken.model").write_text("".join(f"{b64(t)} {i}\n" for t, i in RANKS.items()))
    settings = {
        "added_tokens_decoder": {
            i: {"content": text, "special": text != "<think>"} for text, i in ADDED.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": {"content": "[EOS]"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").write_text("<|im_user|>{{ messages[0].content }}{{eos_token}}")


def save_tekken(folder, lists_special_tokens=True):
    config = {"pattern": TEKKEN_PATTERN, "default_num_special_tokens": 1000}
    stored = {
        "config": config | {"default_vocab_size": 1000 + len(RANKS)},
        "vocab": [{"rank": i, "token_bytes": b64(t)} for i, t in enumerate([*RANKS, b"aaa"])],
    }
    if lists_special_tokens:
        names = ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
        stored["special_tokens"] = [{"rank": i, "token_str": t} for i, t in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(stored))


def test_kimi_gets_tiktokens_ids(folder):
    save_kimi(folder)
    tokenizer = load(folder)
    for text in (*TEXTS, "[BOS] a <think>\n<|im_user|>中[EOS]"):
        token_ids = tokenizer.encode(text).token_ids
        assert token_ids == KIMI.encode(text, allowed_special="all")
        assert tokenizer.decode(token_ids) == text
    assert ADDED["<|im_user|>"] in tokenizer.special_ids
    assert ADDED["<think>"] not in tokenizer.special_ids


def test_kimi_chats_from_the_hub_and_then_from_the_cache(folder, hub):  # noqa: F811
    save_kimi(folder)
    expected = KIMI.encode("<|im_user|>中文 aB[EOS]", allowed_special="all")
    assert render(load("org/model"), HELLO).token_ids == expected
    assert "tokenization_kimi.py" not in hub.downloads
    hub.go_offline()
    assert render(load("org/model"), HELLO).token_ids == expected


@pytest.mark.slow
def test_kimi_gives_structured_output(folder):
    save_kimi(folder)
    config = AutoConfig.from_pretrained(folder, vocab_size=KIMI.n_vocab, eos_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    form = StructuredOutputsParams(choice=["中文's 127", "aB 😀"])
    with LLM(str(folder)) as llm:
        (result,) = llm.chat(HELLO, SamplingParams(max_tokens=32, structured_outputs=form))
    assert result.outputs[0].text in form.choice
    assert result.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: ["version https://git-lfs.github.com/spec/v1"], "not a list of tokens"),
        (lambda lines: lines[1:], "lacks some tokens"),
        (lambda lines: lines[:-1], "do not follow"),
        (lambda lines: [*lines[:-1], f"{b64(b'[BOS]')} {len(RANKS) - 1}"], "there already"),
    ],
)
def test_a_damaged_kimi_vocabulary_is_refused(folder, change, message):
    save_kimi(folder)
    path = folder / "tiktoken.model"
    path.write_text("\n".join(change(path.read_text().splitlines())))
    with pytest.raises(ModelError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["tiktoken.model", "qwen.tiktoken", "tokenizer.model"])
def test_the_split_of_another_tiktoken_file_is_not_guessed(folder, name, caplog):
    save_kimi(folder)
    (folder / "tiktoken.model").rename(folder / name)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["a.TikTokenTokenizer"]})
    assert load(folder).source is None
    assert f"its {name} does not say how to split" in caplog.text
    assert "--tokenizer" in caplog.text


def test_tekken_gets_tiktokens_ids_after_its_special_tokens(folder, hub):  # noqa: F811
    save_tekken(folder)
    template = "{{ bos_token }}[INST]{{ messages[0].content }}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    judge = tiktoken.Encoding("t", pat_str=TEKKEN_PATTERN, mergeable_ranks=RANKS, special_tokens={})
    tokenizer = load("org/model")
    for text in (*TEXTS, "aaa"):
        assert tokenizer.encode(text).token_ids == [1, *(1000 + i for i in judge.encode(text))]
    assert render(tokenizer, HELLO).token_ids == [1, 3, *tokenizer.encode("中文 aB").token_ids[1:]]


@pytest.mark.skipif(find_spec("mistral_common") is not None, reason="the extra is installed")
def test_an_older_tekken_file_names_the_extra(folder, caplog):
    save_tekken(folder, lists_special_tokens=False)
    assert load(folder).source is None
    assert "tekken.json needs `pip install 'ferrule[mistral]'`" in caplog.text


@pytest.mark.parametrize(
    ("word", "pattern", "settings", "is_repaired"),
    [
        ("Ġempower", TikTokenConverter().pattern, {}, True),
        ("Ġempower", TikTokenConverter().pattern, {"fix_mistral_regex": True}, True),
        ("Ġempower", TikTokenConverter().pattern, {"fix_mistral_regex": False}, False),
        ("Ġempower", r"\S+", {}, False),
        ("Ġother", TikTokenConverter().pattern, {}, False),
    ],
    ids=["affected", "asked", "declined", "another-split", "another-vocabulary"],
)
def test_only_tekkens_vocabulary_with_llamas_split_is_repaired(
    folder, word, pattern, settings, is_repaired
):
    vocab = {"1": 0, "2": 1, "12": 2, "Ġthe": 1278, word: 50_000, "Ġsynchronize": 131_000}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("1", "2")]))
    splits = tokenizers.pre_tokenizers
    split = splits.Split(tokenizers.Regex(pattern), "isolated")
    stored.pre_tokenizer = splits.Sequence([split, splits.ByteLevel(False, use_regex=False)])
    stored.save(str(folder / "tokenizer.json"))
    settings = settings | {"tokenizer_class": "LlamaTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit(folder / "config.json", model_type="mistral")
    assert load(folder).encode("12").token_ids == ([0, 1] if is_repaired else [2])
