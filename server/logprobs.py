"""Writes the logprobs of a reply's text, in the shape that OpenAI's chat and Responses share."""

from ferrule.core.request import TokenLogprobs
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.server.json_encoding import Json

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class LogprobWriter:
    """Writes the entries of one reply, which name each token many times."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_fields: dict[int, Json] = {}  # by token id

    def entry(self, logprobs: TokenLogprobs) -> Json:
        logprobs = clamp_logprobs(logprobs)
        top = map(self._token, logprobs.top_token_ids, logprobs.top_logprobs)
        return self._token(logprobs.token_id, logprobs.logprob) | {"top_logprobs": list(top)}

    def _token(self, token_id: int, logprob: float) -> Json:
        if token_id not in self._token_fields:
            self._token_fields[token_id] = {
                "token": self._tokenizer.token_label(token_id),
                "bytes": list(self._tokenizer.token_bytes(token_id)),
            }
        return self._token_fields[token_id] | {"logprob": logprob}


def clamp_logprobs(entry: TokenLogprobs) -> TokenLogprobs:
    return entry._replace(
        logprob=max(entry.logprob, _LOWEST_LOGPROB),
        top_logprobs=[max(logprob, _LOWEST_LOGPROB) for logprob in entry.top_logprobs],
    )
