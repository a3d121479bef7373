"""Pooling checkpoints for tests: real ones, and tiny ones with a byte tokenizer."""

import json

import transformers
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import save_tiny_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "",
    "  Äpfel und 梨 [SEP] are fruit.\n",
]
_POST_PROCESSORS = {
    "bert": {"single": "<start> $A <end>", "pair": "<start> $A <end> $B:1 <end>:1"},
    "roberta": {"single": "<start> $A <end>", "pair": "<start> $A <end> <end> $B <end>"},
    "last": {"single": "$A <end>", "pair": "$A <end> $B <end>"},
}


def words(number):
    """Returns a text that the real checkpoints read as `number` tokens."""
    known = "the old river runs past a small town in winter every day".split()  # noqa: SIM905
    return " ".join(known[index * index % 11 + index % 2] for index in range(number))


def save_pooling_model(
    folder, family="bert", template="bert", *, head="", files=None, config=(), **tokenizer_settings
):
    """Saves a tiny pooling model that reads 24 tokens. `files` maps more file names to JSON."""
    settings = {"num_labels": 1, "max_position_embeddings": 64} | dict(config)
    save_tiny_model(folder, family, head=head, **settings)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [("<start>", 1), ("<end>", 2)]
    backend.post_processor = processors.TemplateProcessing(
        **_POST_PROCESSORS[template], special_tokens=special
    )
    (folder / "chat_template.jinja").unlink()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        model_max_length=24,
        **{"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        | tokenizer_settings,
    ).save_pretrained(folder)
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def module_files(mode="mean", *, normalize=False):
    """Returns the files that make a checkpoint a sentence-transformers model."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    return {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules[: 2 + normalize])
        ],
        "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": mode},
    }
