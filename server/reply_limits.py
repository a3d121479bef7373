"""Bounds the tokens and logprobs that the server holds in memory for one reply."""

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.request_state import RequestState
from ferrule.server.options import HttpOptions

_MIN_IMPLIED_MAX_TOKENS = 1024
"""The lowest `max_tokens` that the reply limits may set for a request that gives none."""


def limit_reply(
    request_state: RequestState,
    options: HttpOptions,
    max_model_len: int,
    *,
    echoed_tokens: int,
    is_stream: bool,
    has_max_tokens: bool,
    remedy: str,
) -> None:
    """Refuses a request whose reply could pass a limit, or sets its `max_tokens` if it has none.

    `echoed_tokens` is what one sample of every prompt repeats of the request. That counts in a
    stream too, since it all comes with the first chunks. What a stream generates is not held.
    """
    params = request_state.params
    tokens_left = options.max_reply_tokens - params.n * echoed_tokens
    logprobs_left = options.max_reply_logprobs
    if params.prompt_logprobs is not None:
        logprobs_left -= params.n * request_state.num_prompt_tokens * (1 + params.prompt_logprobs)
    too_many_tokens = f"more than {options.max_reply_tokens} tokens (--max-reply-tokens)"
    too_many_logprobs = f"more than {options.max_reply_logprobs} logprobs (--max-reply-logprobs)"
    advice = "lower n, or send fewer or shorter prompts"
    if logprobs_left < 0:
        raise _too_large("prompt_logprobs", too_many_logprobs, advice)
    if tokens_left < 0:
        raise _too_large("prompt", too_many_tokens, advice)
    if is_stream:
        return

    budget, field, excess = tokens_left, "max_tokens", too_many_tokens
    if params.logprobs is not None and (scored := logprobs_left // (1 + params.logprobs)) < budget:
        budget, field, excess = scored, "logprobs", too_many_logprobs
    wanted = max_model_len if params.max_tokens is None else params.max_tokens
    lengths = (
        min(wanted, max_model_len - len(prompt.token_ids)) for prompt in request_state.prompts
    )
    if params.n * sum(lengths) <= budget:
        return
    per_choice = budget // request_state.num_sequences
    if has_max_tokens or per_choice < max(_MIN_IMPLIED_MAX_TOKENS, params.min_tokens):
        raise _too_large(field, excess, "lower n, " * (params.n > 1) + remedy.format(per_choice))
    request_state.params = params.model_copy(update={"max_tokens": per_choice})


def _too_large(field: str, excess: str, advice: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field}: the reply could hold {excess}; {advice}", field)
