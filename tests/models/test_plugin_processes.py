"""An installed plugin's model is the same class in the frontend and in every rank."""

import pytest

from ferrule import LLM, SamplingParams
from tests.models.test_layers import LAYER
from tests.support.checkpoints import save_tiny_model


@pytest.mark.extended
def test_every_rank_runs_the_class_of_the_device_that_auto_chose(tmp_path, monkeypatch, caplog):
    site, metadata = tmp_path / "site", tmp_path / "site/acme-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ferrule]\nmain = acme_models\n")
    (site / "acme_models.py").write_text(LAYER.replace('name == "acme"', "auto_priority"))
    model, params = str(save_tiny_model(tmp_path, "qwen3")), SamplingParams(temperature=0)
    options = {"max_model_len": 32, "max_num_seqs": 1, "dtype": "float32"}
    with LLM(model, **options) as llm:
        expected = llm.generate("Hello", params)[0].outputs[0].token_ids
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    caplog.set_level("INFO", "ferrule")
    with LLM(model, tensor_parallel_size=2, **options) as llm:
        assert llm.generate("Hello", params)[0].outputs[0].token_ids == expected
    assert "model class: acme_models.AcmeQwen3 of plugin acme:main, in place of" in caplog.text
