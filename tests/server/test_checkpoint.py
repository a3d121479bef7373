import json
import os
import shutil
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.server.checkpoint import resolve_config
from ferrule.server.defaults import _read
from ferrule.server.tokenizer_loader import load_tokenizer

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def spec_of(model, **options):
    return resolve_config(EngineOptions(model=str(model), **options)).spec


def refusal(model, **options):
    with pytest.raises(ModelError) as caught:
        spec_of(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit(path, *removed, **changed):
    content = json.loads(path.read_text())
    for key in removed:
        del content[key]
    path.write_text(json.dumps(content | changed))


def test_the_options_are_kept_and_the_spec_is_plain_data(folder):
    config = resolve_config(EngineOptions(model=str(folder), max_num_seqs=3))
    assert config.max_num_seqs == 3
    spec = config.spec
    assert (spec.architecture, spec.vocab_size, spec.max_length) == ("LlamaForCausalLM", 259, 512)
    assert spec.weight_files == (str(folder / "model.safetensors"),)
    assert json.loads(json.dumps(spec.config)) == spec.config


def test_dummy_weights_need_only_a_config_whose_defaults_are_filled_in(tmp_path):
    stored = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rope_theta": 5.0}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    spec = spec_of(tmp_path, load_format="dummy")
    assert (spec.weight_files, spec.dtype, spec.eos_token_ids) == ((), "float32", ())
    assert spec.config["rope_parameters"]["rope_theta"] == 5.0
    assert set(spec.config["layer_types"]) == {"full_attention"}


def test_the_older_spelling_of_dtype_is_read(folder):
    edit(folder / "config.json", "dtype", torch_dtype="bfloat16")
    assert spec_of(folder).dtype == "bfloat16"


def test_only_indexed_shards_are_listed(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "stray.safetensors")
    model.save_pretrained(folder, max_shard_size="200KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert spec_of(folder).weight_files == tuple(map(str, shards))
    shards[1].unlink()
    assert shards[1].name in refusal(folder)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ({"type": "linear", "factor": 2.0}, 1024),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "original_max_position_embeddings": 64,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            512,
        ),
    ],
)
def test_rope_scaling_sets_the_length(folder, rope, length):
    edit(folder / "config.json", "rope_parameters", rope_scaling=rope)
    assert spec_of(folder).max_length == length


def test_end_tokens_come_from_the_generation_config_else_the_config_and_the_tokenizer(folder):
    edit(folder / "config.json", eos_token_id=9)
    edit(folder / "generation_config.json", eos_token_id=[0, 7, 259, -1])
    assert spec_of(folder).eos_token_ids == (0, 7, 2)
    (folder / "generation_config.json").unlink()
    assert spec_of(folder).eos_token_ids == (9, 2)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ({"architectures": None}, "names no architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized checkpoints (awq)"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"dtype": "float64"}, "float64"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changed, cause):
    edit(folder / "config.json", **changed)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_file_cut_short_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert f"{name} is damaged" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pytorch_model.bin", "pickles"), ("model-q8_0.gguf", "GGUF"), ("notes.txt", "no weights")],
)
def test_other_weight_formats_are_refused(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    assert cause in refusal(folder)


def test_an_index_cannot_point_outside_its_checkpoint(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": "../model/model.safetensors"}}))
    assert "outside the checkpoint" in refusal(folder)


def test_a_wrong_path_is_explained(folder, tmp_path):
    assert "no such folder" in refusal(folder / "missing")
    assert "name the checkpoint's folder" in refusal(folder / "config.json")
    assert "no config.json" in refusal(tmp_path)


def test_a_checkpoints_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    assert spec_of(folder).vocab_size == 259
    assert load_tokenizer(EngineOptions(model=str(folder))).encode("a").token_ids
    assert not (folder / "ran").exists()


class FakeHub(BaseHTTPRequestHandler):
    """Serves one folder as org/model."""

    COMMIT = "a" * 40

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        if (content := self._answer()) is not None:
            self.server.downloads.append(Path(self.path).name)
            self.wfile.write(content)

    def _answer(self):
        _, _, repo, _, revision, name = [*self.path.split("/"), "", ""][:6]
        path = self.server.folder / name
        if repo != "model":
            return self._send(*{"gated": (403, "GatedRepo")}.get(repo, (404, "RepoNotFound")))
        if revision not in ("main", "v1", self.COMMIT):
            return self._send(404, "RevisionNotFound")
        if not path.is_file():
            return self._send(404, self.server.missing_file_code)
        return self._send(200, None, path.read_bytes())

    def _send(self, status, code, content=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{sha256(content or b"").hexdigest()}"')
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as hub:
        hub.folder, hub.downloads, hub.missing_file_code = folder, [], "EntryNotFound"
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


@pytest.mark.parametrize("missing_file_code", ["EntryNotFound", None], ids=["hub", "mirror"])
def test_weights_are_downloaded_only_when_they_will_be_read(hub, folder, missing_file_code):
    hub.missing_file_code = missing_file_code
    (folder / "pytorch_model.bin").write_bytes(b"the same weights again")
    spec_of("org/model", revision="v1", load_format="dummy")
    assert "model.safetensors" not in hub.downloads
    (path,) = spec_of("org/model", revision="v1").weight_files
    assert Path(path).read_bytes() == (folder / "model.safetensors").read_bytes()
    assert "pytorch_model.bin" not in hub.downloads


def test_an_unsupported_architecture_costs_one_download(hub, folder):
    edit(folder / "config.json", architectures=["MambaForCausalLM"])
    assert "MambaForCausalLM" in refusal("org/model")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("org/typo", None, "neither a folder nor a model"),
        ("not a/valid/name", None, "neither a folder nor a model"),
        ("org/gated", None, "it is gated"),
        ("org/model", "v2", "no revision 'v2'"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, model, revision, cause):
    assert cause in refusal(model, revision=revision)


@pytest.mark.slow
def test_a_cached_model_resolves_offline(hub):
    hub.missing_file_code = None  # so the cache has no note of which files do not exist
    online = spec_of("org/model")
    program = (
        "from ferrule.server.checkpoint import *;"
        "print(resolve_config(EngineOptions(model='org/model')).spec.model_dump_json())"
    )
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_ENDPOINT": hub.url,
    }
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert json.loads(done.stdout) == online.model_dump(mode="json")
    assert "modules.json is not in the cache" in done.stderr


def test_a_mirrored_model_needs_no_generation_config(hub, folder):
    hub.missing_file_code = None
    (folder / "generation_config.json").unlink()
    assert _read(EngineOptions(model="org/model"), "auto") == {}


def test_offline_no_client_is_made_and_a_miss_names_the_variable(hub, monkeypatch):
    hub.missing_file_code = None
    online = spec_of("org/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.utils._http.get_session", lambda: pytest.fail("a client"))
    assert spec_of("org/model") == online
    assert "out of reach (HF_HUB_OFFLINE is set)" in refusal("org/other")
