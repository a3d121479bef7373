"""The real checkpoints, and small ones whose tokenizer knows case and spaces."""

import json

import transformers
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import save_tiny_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "",
    "  Äpfel und 梨 [SEP] are fruit.\n",
]
FRAMES = {
    "bert": {"single": "<start> $A <end>", "pair": "<start> $A <end> $B:1 <end>:1"},
    "roberta": {"single": "<start> $A <end>", "pair": "<start> $A <end> <end> $B <end>"},
    "last": {"single": "$A <end>", "pair": "$A <end> $B <end>"},
}


def words(number):
    """That many tokens of the real checkpoints."""
    known = "the old river runs past a small town in winter every day".split()  # noqa: SIM905
    return " ".join(known[index * index % 11 + index % 2] for index in range(number))


def save_pooler(folder, family="bert", frame="bert", *, head="", files=None, **tokenizer_settings):
    """It reads 24 tokens, one a byte. `files` maps names to JSON."""
    save_tiny_model(folder, family, head=head, num_labels=1, max_position_embeddings=64)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [("<start>", 1), ("<end>", 2)]
    backend.post_processor = processors.TemplateProcessing(**FRAMES[frame], special_tokens=special)
    (folder / "chat_template.jinja").unlink()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        model_max_length=24,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **tokenizer_settings,
    ).save_pretrained(folder)
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def module_files(mode="mean", *, normalize=False):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    return {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules[: 2 + normalize])
        ],
        "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": mode},
    }
