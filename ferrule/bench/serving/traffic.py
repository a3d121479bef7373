"""Generates the prompts, output lengths and arrival times of a serving benchmark."""

from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import NamedTuple

from ferrule.bench.serving.options import LoadOptions

_VOCABULARY = (
    "act add age ago aid aim air all and any arm art ask bad bag bar bed big bit box boy bus but "
    "buy can cap car cat cup cut day did dog dry due egg end eye fan far fat fee few fit fix fly "
    "for fun gap gas get got had has her him his hit hot how its job joy key law lay led leg let "
    "lie lot low man map may met mix net new nor not now off oil old one our out own pay pen per "
    "pot put ran raw red row run say sea see set she sit six sky son sum sun tax the tip too top "
    "try two use via was way web who why win yes yet you "
)
_WORDS = _VOCABULARY.split()
"""The words of prompts. Each is one token in common tokenizers, and three bytes long."""


class PlannedRequest(NamedTuple):
    """A request to send, with its expected token counts."""

    due: float
    """The time to send it, in seconds after the start."""
    prompt: str
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class TokenEstimator:
    """Converts between a prompt's words and its tokens, in place of the server's tokenizer."""

    tokens_per_word: float = 1
    fixed_tokens: float = 0
    """The tokens that the server adds: BOS, the chat template and its system prompt."""

    def tokens(self, words: int) -> int:
        return round(self.fixed_tokens + words * self.tokens_per_word)

    def words(self, tokens: int) -> int:
        return max(1, round((tokens - self.fixed_tokens) / self.tokens_per_word))


def calibration_prompt(words: int) -> str:
    """Makes a prompt that shares no prefix with a planned one, so that it primes no cache."""
    return " ".join(["odd", *_WORDS][:words])


def plan_requests(load: LoadOptions, estimator: TokenEstimator) -> list[PlannedRequest]:
    """Generates a run's requests. Past the shared prefix, prompts differ within a word or two."""
    random = Random(load.seed)
    prefix = random.choices(_WORDS, k=round(load.random_prefix_len / estimator.tokens_per_word))
    first_words = random.sample(_WORDS, len(_WORDS))

    def jitter(length: int) -> int:
        spread = int(length * load.random_range_ratio)
        return random.randint(length - spread, length + spread)

    requests = []
    for index, due in enumerate(_arrivals(load)):
        rest = random.choices(_WORDS, k=estimator.words(jitter(load.random_input_len)) - 1)
        words = [*prefix, first_words[index % len(first_words)], *rest]
        tokens = estimator.tokens(len(words)), jitter(load.random_output_len)
        requests.append(PlannedRequest(due, " ".join(words), *tokens))
    return requests


def _arrivals(load: LoadOptions) -> list[float]:
    """Returns gamma-distributed arrival times, scaled to exactly the requested mean rate."""
    if load.request_rate is None:
        return [0.0] * load.num_prompts
    random = Random(f"arrivals {load.seed}")  # its own, so that the rate changes no prompt
    shape = load.burstiness
    gaps = [random.gammavariate(shape, 1) if shape else 1 for _ in range(load.num_prompts - 1)]
    seconds, total = len(gaps) / load.request_rate, sum(gaps) or 1
    return [at / total * seconds for at in accumulate(gaps, initial=0)]
