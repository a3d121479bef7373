"""Compares real MPNet and ModernBERT checkpoints with their references."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from ferrule import LLM
from tests.support.pooling_checkpoints import DOCUMENTS, QUERY, words

pytestmark = [pytest.mark.slow, pytest.mark.extended]

MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
TEXTS = [QUERY, *DOCUMENTS, words(200), " ".join(DOCUMENTS) * 15 + words(600)]


def embed(model, **options):
    with LLM(model, **options) as llm:
        outputs = llm.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
    vectors = np.array([output.outputs.embedding for output in outputs])
    return vectors, [output.prompt_token_ids for output in outputs]


def test_mpnet_matches_sentence_transformers():
    expected = SentenceTransformer(MPNET, device="cpu").encode(TEXTS)
    for options in ({}, {"dtype": "float32", "device": "portable"}):
        actual, token_ids = embed(MPNET, **options)
        assert len(token_ids[-1]) == 384
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@torch.no_grad()
def test_modernbert_matches_transformers():
    inputs = transformers.AutoTokenizer.from_pretrained(MODERNBERT)(TEXTS).input_ids
    assert len(inputs[-1]) > 1000
    model = transformers.AutoModel.from_pretrained(MODERNBERT)
    expected = torch.cat([model(torch.tensor([ids]))[0].mean(1) for ids in inputs]).numpy()
    for options in ({}, {"dtype": "float32", "device": "portable"}):
        actual, token_ids = embed(MODERNBERT, **options)
        assert token_ids == inputs
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4)
