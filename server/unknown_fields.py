"""Decides whether to refuse or to ignore a request field that Ferrule does not act on.

A field that would change the output on OpenAI's or vLLM's server is refused, and so is a
misspelling of a known one. Any other is ignored, as those servers' clients expect.
"""

import logging
from collections.abc import Collection, Mapping
from threading import Lock

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.spelling import intended_name

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256

NeutralValues = dict[str, tuple[object, ...]]
"""Maps each unsupported field to the values that turn it off, which are accepted."""

_WITHOUT_EFFECT = frozenset(
    {
        # OpenAI's: hints, bookkeeping, and settings of its caches
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        "verbosity",
        # vLLM's: bookkeeping, and settings of beam search, media and slow tokenizers
        "early_stopping",
        "guided_decoding_backend",
        "media_io_kwargs",
        "mm_processor_kwargs",
        "request_id",
        "session_id",
        "spaces_between_special_tokens",
    }
)
UNSUPPORTED: NeutralValues = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "modalities": (["text"], []),
    "moderation": (),
    "suffix": ("",),
    "web_search_options": (),
    # vLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "ec_transfer_params": ({},),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # Fields of another route
    "functions": ([],),
    "messages": ([],),
    "prompt": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
}
UNSUPPORTED_FOR_POOLING: NeutralValues = {
    "activation": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "normalize": (),
    "softmax": (),
    "truncation_side": ("right",),
    "use_activation": (True,),
}

_ADVICE = {
    "best_of": "use n",
    "chat_template": "start the server with --chat-template",
    "return_tokens_as_token_ids": "use return_token_ids",
    **dict.fromkeys(("functions", "messages", "tools", "top_logprobs"), "it belongs to chat"),
    **dict.fromkeys(("activation", "softmax"), "to classify or to score, use use_activation"),
    "prompt": "it belongs to completions",
    **{
        f"guided_{form}": f"use structured_outputs.{form}"
        for form in ("json", "regex", "choice", "grammar")
    },
}
# Other servers' fields that happen to be one letter away from a known one.
_NOT_MISSPELT = frozenset({"min_k", "mode", "models", "speed", "top_a", "top_n"})


def check_unknown_fields(
    extra: Mapping[str, object], known: Collection[str], unsupported: NeutralValues
) -> list[str]:
    """Raises for a field in `extra` that cannot be ignored, and returns the names to log.

    `known` are the fields that the route acts on.
    """
    unknown, names = [], [*known, *unsupported]
    for name, value in extra.items():
        if name in _WITHOUT_EFFECT:
            continue
        meant = None if name in _NOT_MISSPELT else intended_name(name, names)
        if meant is None:
            unknown.append(name)
        elif meant in known:
            raise InvalidRequestError(
                f"{name:.80}: this field is not known; did you mean {meant}?", name[:80]
            )
        elif value not in unsupported[meant]:
            advice = f"; {_ADVICE[meant]}" if meant in _ADVICE else ""
            raise InvalidRequestError(
                f"{name:.80}: this field is not supported here{advice}", name[:80]
            )
    return unknown


class IgnoredFieldLogger:
    """Logs the name of each ignored field once. Thread-safe.

    Clients choose the names, so it stops after `MAX_LOGGED_NAMES`.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._lock = Lock()

    def log(self, names: list[str]) -> None:
        with self._lock:
            new = [name for name in dict.fromkeys(n[:80] for n in names) if name not in self._seen]
            if new := new[: MAX_LOGGED_NAMES - len(self._seen)]:
                self._seen.update(new)
                last = "; no more will be named" if len(self._seen) == MAX_LOGGED_NAMES else ""
                logger.warning("ignoring unknown request fields: %s%s", ascii(new)[1:-1], last)
