"""Tests offline starts from a cache: the result is the same, or the missing file is named."""

# ruff: noqa: F811
import shutil

import huggingface_hub
import pytest
import transformers

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.input_processor import ProcessorConfig
from ferrule.frontend.options import TextOptions
from tests.frontend.checkpoint.helpers import edit
from tests.support.fake_hub import hub  # noqa: F401
from tests.support.pooling_checkpoints import module_files, save_pooling_model

SETTINGS = {
    "sentence_bert_config.json": {"max_seq_length": 12},
    "config_sentence_transformers.json": {"truncate_dim": 8},
}


@pytest.fixture(scope="module")
def checkpoints(tiny_llama, tmp_path_factory):
    def save(*family, **settings):
        return save_pooling_model(tmp_path_factory.mktemp("pooling"), *family, **settings)

    reranker = save(head="ForSequenceClassification")
    edit(reranker / "config.json", sbert_ce_default_activation_function="torch.nn.Identity")
    return {
        "generator": tiny_llama,
        "embedder": save(files=module_files("cls") | SETTINGS),
        "bare embedder": save(files=module_files("cls")),
        "decoder": save("qwen3", "last", head="ForCausalLM", files=module_files() | SETTINGS),
        "encoder": save(),
        "reranker": reranker,
        "classifier": save(head="ForSequenceClassification", config={"num_labels": 3}),
    }


@pytest.fixture
def folder(checkpoints, kind):
    return checkpoints[kind]


def start(model="org/model"):
    config = resolve_config(EngineOptions(model=str(model)))
    text = ProcessorConfig.load(config, TextOptions())
    spec = config.spec
    prompt = text.tokenizer.encode("Hi").token_ids
    return spec.pooling, spec.max_length, spec.eos_token_ids, prompt, text.tokenizer.template_text()


def fetch_each_file(hub):
    """Fills the cache file by file, which leaves no record of which files exist."""
    for path in hub.folder.rglob("*.*"):
        hub.fetch(path.relative_to(hub.folder).as_posix())


def fetch_snapshot(_):
    huggingface_hub.snapshot_download("org/model")


def start_on_a_mirror(hub):
    hub.missing_file_code = None
    start()


def load_with_transformers(_):
    transformers.AutoModelForCausalLM.from_pretrained("org/model")
    transformers.AutoTokenizer.from_pretrained("org/model")


@pytest.mark.parametrize(
    ("kind", "name", "fill"),
    [
        ("embedder", "modules.json", fetch_each_file),
        ("embedder", "sentence_bert_config.json", fetch_each_file),
        ("embedder", "config_sentence_transformers.json", fetch_each_file),
        ("decoder", "modules.json", fetch_each_file),
        ("generator", "tokenizer.json", fetch_snapshot),
        ("generator", "tokenizer_config.json", fetch_each_file),
        ("generator", "generation_config.json", fetch_each_file),
    ],
)
def test_a_file_that_was_never_fetched_is_refused_by_name(hub, fill, name):
    fill(hub)
    (hub.snapshot / name).unlink()
    hub.go_offline()
    with pytest.raises(ModelError, match=f"{name} was never fetched"):
        start()


@pytest.mark.parametrize("kind", ["generator"])
def test_a_template_that_the_cache_may_lack_is_named(hub, caplog):
    fetch_each_file(hub)
    (hub.snapshot / "chat_template.jinja").unlink()
    hub.go_offline()
    start()
    assert "chat_template.jinja" in caplog.text


@pytest.mark.parametrize(
    ("kind", "fill"),
    [
        ("generator", load_with_transformers),
        ("generator", fetch_each_file),
        ("embedder", fetch_each_file),
        ("reranker", fetch_each_file),
        ("classifier", fetch_each_file),
        ("encoder", fetch_snapshot),
        ("bare embedder", fetch_snapshot),
        ("encoder", start_on_a_mirror),
        ("bare embedder", start_on_a_mirror),
        ("bare embedder", lambda _: start()),
    ],
)
def test_a_whole_cache_starts_as_the_folder_does(hub, folder, fill):
    fill(hub)
    hub.go_offline()
    assert start() == start(folder)


@pytest.mark.parametrize("kind", ["encoder"])
def test_the_refusals_advice_works(hub, folder, tmp_path):
    fetch_each_file(hub)
    hub.go_offline()
    with pytest.raises(ModelError, match=r"modules\.json was never fetched.*name a folder"):
        start()
    assert start(shutil.copytree(hub.snapshot, tmp_path / "whole")) == start(folder)
