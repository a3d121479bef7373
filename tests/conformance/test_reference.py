"""The suite's float64 reference agrees with transformers."""

import copy

import numpy as np
import pytest
import torch
import transformers

from ferrule.conformance.check import NotRun
from ferrule.conformance.families import FAMILIES, POISON_TOKEN, reference_for, write_checkpoint
from ferrule.conformance.reference import ops, sampling
from ferrule.core.config import EngineOptions
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.models import ferrule_register_models
from tests.models.test_families import CASES, LONGROPE, rope
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, random_prompts

(PROMPT,) = random_prompts(90, vocab_size=POISON_TOKEN)


def largest_error(spec, folder):
    ours = ops.log_softmax(reference_for(spec).logits(PROMPT))
    return abs(ours - Reference(folder).logprobs(PROMPT).numpy()).max()


def test_every_family_is_built_in():
    assert {each.architecture for each in FAMILIES.values()} <= ferrule_register_models().keys()


def as_transformers_saves_it(name, folder):
    spec = write_checkpoint(folder, name)
    (folder / "model.safetensors").hardlink_to(spec.weight_files[0])
    config = copy.deepcopy(spec.config) | {"architectures": [spec.architecture]}
    transformers.AutoConfig.for_model(**config).save_pretrained(folder)
    return spec


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].pooling])
def test_the_seeded_models_match_transformers(name, tmp_path):
    assert largest_error(as_transformers_saves_it(name, tmp_path), tmp_path) < 5e-5


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].pooling])
@torch.no_grad()
def test_the_seeded_poolers_match_transformers(name, tmp_path):
    spec, prompt = as_transformers_saves_it(name, tmp_path), [*PROMPT[:20], 1, *PROMPT[20:]]
    model = getattr(transformers, spec.architecture).from_pretrained(tmp_path)
    inputs = {"input_ids": torch.tensor([prompt])}
    if spec.config.get("type_vocab_size") == 2:
        inputs["token_type_ids"] = (torch.arange(len(prompt))[None] >= 30).long()
    (output,) = model(**inputs)[0]
    if spec.task == "score":
        theirs = output.sigmoid()
    else:
        row = output.mean(0) if spec.pooling.mode == "mean" else output[-1]
        theirs = row / row.norm()
    np.testing.assert_allclose(reference_for(spec).pooled(prompt, 30), theirs, atol=2e-6)


@pytest.mark.parametrize("trained", [20, 200])
def test_longrope_matches_transformers_on_both_sides_of_its_switch(trained, tmp_path):
    length = {"original_max_position_embeddings": trained}
    save_tiny_model(tmp_path, "phi3", **length, **rope("longrope", **LONGROPE | length))
    assert largest_error(resolve_config(EngineOptions(model=str(tmp_path))).spec, tmp_path) < 1e-4


MODEL_TYPES = {kind for x in FAMILIES.values() for kind in (x.config["model_type"], *x.kin)}
LACK_PARTS = "gemma4", "gemma4-moe", "granite-hybrid"
COVERED = [case for case in CASES if CASES[case][0] in MODEL_TYPES and case not in LACK_PARTS]


@pytest.mark.slow
@pytest.mark.parametrize("case", [*LACK_PARTS, "smollm3"])
def test_a_model_with_a_part_that_the_references_lack_is_not_judged(case, tmp_path):
    family, overrides = CASES[case]
    save_tiny_model(tmp_path, family, **overrides)
    with pytest.raises(NotRun, match="has no"):
        reference_for(resolve_config(EngineOptions(model=str(tmp_path))).spec).logits(PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("case", COVERED)
def test_each_config_feature_matches_transformers(case, tmp_path):
    family, overrides = CASES[case]
    save_tiny_model(tmp_path, family, **overrides)
    spec = resolve_config(EngineOptions(model=str(tmp_path))).spec
    assert largest_error(spec, tmp_path) < 1e-4


def test_softcap_matches_transformers():
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    q, k, v = np.random.default_rng(0).normal(0, 2, (3, 6, 2, 8))
    layer = torch.nn.Module().eval()
    layer.num_key_value_groups = 1
    by_head = (torch.tensor(x).transpose(0, 1)[None] for x in (q, k, v))
    mask = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    theirs, _ = eager_attention_forward(layer, *by_head, mask, scaling=0.4, softcap=1.5)
    ours = ops.attention(*(x.reshape(6, -1) for x in (q, k, v)), 8, 0.4, None, softcap=1.5)
    np.testing.assert_allclose(ours, theirs.reshape(6, -1), atol=1e-5)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(259, 1, 0), (7, 1, 0), (259, 0.8, 0), (20, 0.9, 0.2)]
)
def test_sampling_matches_transformers_processors(top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(0, 2, 259)
    settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    params = SamplingParams(temperature=0.7, repetition_penalty=1.3, **settings)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    theirs = processors(torch.tensor([PROMPT]), torch.tensor(logits)[None]).softmax(1)[0]
    scores = sampling.apply_penalties(logits, params, PROMPT[:50], PROMPT[50:])
    np.testing.assert_allclose(sampling.distribution(scores, params), theirs, atol=1e-12)


def test_gumbel_argmax_samples_each_token_with_its_probability():
    probs, rng = np.array([0.5, 0.3, 0.15, 0.05]), np.random.default_rng(0)
    keys = rng.integers(-(2**31), 2**31, (4000, 2))
    winners = [
        sampling.gumbel_scores(2 * np.log(probs), 2, key, np.arange(4)).argmax() for key in keys
    ]
    np.testing.assert_allclose(np.bincount(winners) / len(keys), probs, atol=0.025)
