"""The requests of a run: what each asks for, and when it is due."""

from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import NamedTuple

from ferrule.bench.serving.options import Load

_VOCABULARY = (
    "act add age ago aid aim air all and any arm art ask bad bag bar bed big bit box boy bus but "
    "buy can cap car cat cup cut day did dog dry due egg end eye fan far fat fee few fit fix fly "
    "for fun gap gas get got had has her him his hit hot how its job joy key law lay led leg let "
    "lie lot low man map may met mix net new nor not now off oil old one our out own pay pen per "
    "pot put ran raw red row run say sea see set she sit six sky son sum sun tax the tip too top "
    "try two use via was way web who why win yes yet you "
)
_WORDS = _VOCABULARY.split()
"""Each is one token in common tokenizers. All are equally long, so bytes are predictable too."""


class PlannedRequest(NamedTuple):
    due: float
    """Seconds after the start."""
    prompt: str
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class PromptScale:
    """How a server counts a prompt of these words. It stands in for the server's tokenizer."""

    tokens_per_word: float = 1
    fixed_tokens: float = 0
    """BOS, the chat template and its system prompt."""

    def tokens(self, words: int) -> int:
        return round(self.fixed_tokens + words * self.tokens_per_word)

    def words(self, tokens: int) -> int:
        return max(1, round((tokens - self.fixed_tokens) / self.tokens_per_word))


def sample_prompt(words: int) -> str:
    """Starts with a word that no planned prompt starts with, so that it primes no cache."""
    return " ".join(["odd", *_WORDS][:words])


def plan_requests(load: Load, scale: PromptScale) -> list[PlannedRequest]:
    """Beyond `random_prefix_len`, two prompts have at most a word or two in common at the start."""
    random = Random(load.seed)
    prefix = random.choices(_WORDS, k=round(load.random_prefix_len / scale.tokens_per_word))
    openers = random.sample(_WORDS, len(_WORDS))

    def around(length: int) -> int:
        spread = int(length * load.random_range_ratio)
        return random.randint(length - spread, length + spread)

    requests = []
    for index, due in enumerate(_arrivals(load)):
        rest = random.choices(_WORDS, k=scale.words(around(load.random_input_len)) - 1)
        words = [*prefix, openers[index % len(openers)], *rest]
        tokens = scale.tokens(len(words)), around(load.random_output_len)
        requests.append(PlannedRequest(due, " ".join(words), *tokens))
    return requests


def _arrivals(load: Load) -> list[float]:
    """Scaled so that their mean rate is the one asked for, whatever the seed."""
    if load.request_rate is None:
        return [0.0] * load.num_prompts
    random = Random(f"arrivals {load.seed}")  # its own, so that the rate changes no prompt
    shape = load.burstiness
    gaps = [random.gammavariate(shape, 1) if shape else 1 for _ in range(load.num_prompts - 1)]
    seconds, total = len(gaps) / load.request_rate, sum(gaps) or 1
    return [at / total * seconds for at in accumulate(gaps, initial=0)]
