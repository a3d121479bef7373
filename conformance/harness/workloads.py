"""Traffic that takes an engine to the limits that its settings give it."""

from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.conformance.harness.traffic import TrafficGenerator, ascending_tokens, greedy
from ferrule.core.contract.backend import Settings

_OUTPUT_TOKENS = 3


def roomy_pool(settings: Settings) -> int:
    """Returns the number of blocks in which these workloads need no preemption."""
    limits, size = settings.limits, settings.block_size
    # The first requests generate for as long as the others are still being admitted.
    turns = -(-limits.capacity // min(limits.max_prefills, max(1, limits.max_tokens // 8)))
    each = -(-min(2 * turns + 24, settings.max_model_len) // size)
    return limits.capacity * each + (2 * settings.max_model_len + limits.max_tokens) // size + 4


def fill_every_slot(traffic: TrafficGenerator) -> None:
    """Holds a request with settings of its own in every slot, and then a plain one."""
    settings = traffic.harness.settings

    def with_settings(index: int) -> RequestRecord:
        params = ascending_tokens(None, first=10 + index % 240, logprobs=1)
        if index % 4 == 2:
            params = greedy(None, frequency_penalty=-2, logprobs=settings.max_logprobs)
        return traffic.add(1 + index % 3, params, constrained=index % 4 == 1)

    for add in (with_settings, lambda index: traffic.add(2, greedy(None, logprobs=index % 2))):
        added = [add(index) for index in range(settings.limits.capacity)]
        for record in reversed(added):
            while len(record.token_ids) < _OUTPUT_TOKENS and not record.ended:
                traffic.step()
        traffic.abort(*added)
        traffic.finish()


def fill_the_context(traffic: TrafficGenerator) -> None:
    """Generates up to the last position, scores a long prompt, and then reuses its prefix."""
    longest, most = traffic.engine.settings.max_model_len, traffic.harness.settings.max_logprobs
    first = traffic.add(
        longest - _OUTPUT_TOKENS, greedy(None, logprobs=1, prompt_logprobs=min(most, 40))
    )
    traffic.run([1], greedy(_OUTPUT_TOKENS, logprobs=most))
    traffic.run([first.prompt[: longest * 3 // 4] + traffic.prompt(2)], greedy(2, logprobs=1))


def fill_a_step(traffic: TrafficGenerator, tokens: int, *, scored: bool = False) -> None:
    """Sends prompts that add up to `tokens`, cut at random places."""
    longest, limits = traffic.engine.settings.max_model_len - 2, traffic.harness.settings.limits
    lengths = [longest] * (tokens // longest) + [tokens % longest] * bool(tokens % longest)
    if len(lengths) < min(limits.capacity, limits.max_prefills) and lengths[0] > 1:
        cut = int(traffic.rng.integers(1, min(lengths[0], 40)))
        lengths = [cut, lengths[0] - cut, *lengths[1:]]
    for index, length in enumerate(lengths):
        traffic.add(length, greedy(2, logprobs=1, prompt_logprobs=1 if scored > index else None))
    traffic.finish()
