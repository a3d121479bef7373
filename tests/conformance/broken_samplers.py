"""Broken samplers, logprobs and token ops, whose mistakes need a size, a setting or luck."""

import torch

from ferrule.backends.portable.sampler import PortableFillTokens, PortableLogprobs, PortableSampler
from tests.conformance.faults import caught_by


@caught_by("ops.fill-tokens")
class SlotsAre8Bits(PortableFillTokens):
    def __call__(self, token_ids, last_tokens):
        wrapped = torch.where(token_ids < 0, -1 - (-1 - token_ids) % 256, token_ids)
        return super().__call__(wrapped, last_tokens)


@caught_by("ops.fill-tokens")
class LastTokensAreReadOnce(PortableFillTokens):
    def __call__(self, token_ids, last_tokens):
        kept = vars(self).setdefault(f"last {len(last_tokens)}", last_tokens.clone())
        return super().__call__(token_ids, kept)


@caught_by("ops.logprobs")
class TopHoldsAtMost32(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        out, places = super().__call__(logits, targets, top_counts), torch.arange(self.spec.max_top)
        return out._replace(top_token_ids=out.top_token_ids[:, places.clamp(max=31)])


@caught_by("ops.logprobs")
class RanksAre16Bits(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        out = super().__call__(logits, targets, top_counts)
        return out._replace(ranks=out.ranks & 0xFFFF)


@caught_by("ops.logprobs")
class LogOfASoftmax(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        out = super().__call__(logits, targets, top_counts)
        return out._replace(logprobs=out.logprobs.where(out.logprobs > -104, -torch.inf))


@caught_by("ops.logprobs")
class EachTileOffersEightTopTokens(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        out = super().__call__(logits, targets, top_counts)
        if logits.shape[1] <= 4096:
            return out
        tiles = out.top_token_ids // 4096
        is_offered = (tiles[:, :, None] == tiles[:, None]).tril().sum(2) <= 8
        return out._replace(top_token_ids=out.top_token_ids * is_offered)


@caught_by("ops.logprobs")
class LogprobsHaveOneOutputBuffer(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        out = super().__call__(logits, targets, top_counts)
        buffer = vars(self).setdefault(f"out {len(logits)}", out.logprobs)
        return out._replace(logprobs=buffer.copy_(out.logprobs))


@caught_by("ops.non-finite-logits")
class TilesOfMinusInfinityHideNaN(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        tiles = [
            tile.where(
                ~(tile.nan_to_num(-torch.inf, neginf=-torch.inf).amax(1, True).isneginf()),
                -torch.inf,
            )
            for tile in logits.split(64, 1)
        ]
        return super().__call__(torch.cat(tiles, 1), targets, top_counts)


@caught_by("ops.non-finite-logits", "full")
class TopPathDropsNaN(PortableLogprobs):
    def __call__(self, logits, targets, top_counts):
        is_dropped = logits.isnan() & (top_counts > 0)[:, None]
        return super().__call__(logits.masked_fill(is_dropped, -100), targets, top_counts)


@caught_by("ops.greedy")
class RecordedTokenIs16Bits(PortableSampler):
    def __call__(self, logits, rows, state):
        tokens, state = super().__call__(logits, rows, state)
        return tokens, state._replace(last_tokens=state.last_tokens & 0xFFFF)


@caught_by("ops.greedy")
class MaximumStartsAtMinus10000(PortableSampler):
    def __call__(self, logits, rows, state):
        return super().__call__(logits.clamp(min=-1e4), rows, state)


@caught_by("ops.greedy")
class PaddingIsCountedInSlotZero(PortableSampler):
    def __call__(self, logits, rows, state):
        tokens, state = super().__call__(logits, rows, state)
        state.history[:-1, tokens[rows.slots == len(state.history) - 1].long()] += 2
        return tokens, state


@caught_by("ops.penalties")
class CountsSaturateAt255(PortableSampler):
    def __call__(self, logits, rows, state):
        excess = (state.history - 510).clamp(min=0) & ~1
        tokens, state = super().__call__(
            logits, rows, state._replace(history=state.history - excess)
        )
        return tokens, state._replace(history=state.history + excess)


@caught_by("ops.penalties")
class RepetitionBelowOneIsOff(PortableSampler):
    def __call__(self, logits, rows, state):
        penalty = rows.repetition_penalty.clamp(min=1)
        return super().__call__(logits, rows._replace(repetition_penalty=penalty), state)


@caught_by("ops.penalties", "full")
class BanIsAFiniteBias(PortableSampler):
    def __call__(self, logits, rows, state):
        tokens, after = super().__call__(
            logits, rows, state._replace(bias=state.bias.clamp(min=-1e4))
        )
        return tokens, after._replace(bias=state.bias)


@caught_by("ops.penalties")
class GreedyBatchSkipsPenalties(PortableSampler):
    def __call__(self, logits, rows, state):
        if not rows.temperature.any():
            rows = rows._replace(presence_penalty=0 * rows.presence_penalty)
        return super().__call__(logits, rows, state)


@caught_by("ops.penalties")
class TemperatureComesBeforePenalties(PortableSampler):
    def __call__(self, logits, rows, state):
        is_hot = rows.temperature > 0
        scaled = logits.float() / rows.temperature.where(is_hot, 1)[:, None]
        return super().__call__(scaled, rows._replace(temperature=is_hot.float()), state)


@caught_by("ops.noise")
class LowTemperatureIsGreedy(PortableSampler):
    def __call__(self, logits, rows, state):
        temperature = rows.temperature * (rows.temperature >= 0.01)
        return super().__call__(logits, rows._replace(temperature=temperature), state)


@caught_by("ops.noise")
class TemperatureIsBfloat16(PortableSampler):
    def __call__(self, logits, rows, state):
        temperature = rows.temperature.bfloat16().float()
        return super().__call__(logits, rows._replace(temperature=temperature), state)


class OwnNoise(PortableSampler):
    """Makes the noise itself for rows with only a temperature, and hands on the winner."""

    def __call__(self, logits, rows, state):
        bits = torch.arange(self.spec) ^ rows.noise_keys[:, :1]
        for added in (0, rows.noise_keys[:, 1:]):
            bits = (bits + added) & 0xFFFFFFFF
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
                bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
        noisy = logits.double() / rows.temperature[:, None] - self.exponential(bits).log()
        is_plain = (rows.temperature > 0) & (rows.top_k == self.spec) & (rows.biased == 0)
        is_plain &= (rows.top_p == 1) & (rows.min_p == 0) & (rows.presence_penalty == 0)
        scores = torch.where(is_plain[:, None], noisy.float(), logits.float())
        return super().__call__(
            scores, rows._replace(temperature=rows.temperature * ~is_plain), state
        )


@caught_by("ops.noise")
class NoiseHas24Bits(OwnNoise):
    def exponential(self, bits):
        return -torch.log1p(-((bits >> 8).double() + 0.5) / 2**24)


@caught_by("ops.noise")
class NoiseIsClampedAtTheTop(OwnNoise):
    def exponential(self, bits):
        return -torch.log1p(-((bits.double() + 0.5) / 2**32).clamp(max=1 - 1e-4))


@caught_by("ops.filters")
class FiltersSeeTheTop1024(PortableSampler):
    def __call__(self, logits, rows, state):
        is_filtered = (rows.top_k < self.spec) | (rows.top_p < 1)
        top_k = torch.where(is_filtered, rows.top_k.clamp(max=1024), rows.top_k)
        return super().__call__(logits, rows._replace(top_k=top_k), state)


@caught_by("ops.filters")
class TopPNearOneIsOff(PortableSampler):
    def __call__(self, logits, rows, state):
        return super().__call__(logits, rows._replace(top_p=rows.top_p.bfloat16().float()), state)


@caught_by("ops.filters", "full")
class TopKFrom129To256IsRoundedUp(PortableSampler):
    def __call__(self, logits, rows, state):
        is_rounded = (rows.top_k > 128) & (rows.top_k < 256)
        return super().__call__(
            logits, rows._replace(top_k=rows.top_k.where(~is_rounded, 256)), state
        )


@caught_by("ops.sampler-batches")
class SettingsAreReadByLane(PortableSampler):
    def __call__(self, logits, rows, state):
        lanes = torch.arange(len(logits)) % 16
        return super().__call__(logits, rows._replace(temperature=rows.temperature[lanes]), state)


@caught_by("ops.sampler-batches")
class SlotsAreBytes(PortableSampler):
    def __call__(self, logits, rows, state):
        return super().__call__(logits, rows._replace(slots=rows.slots & 0xFF), state)


@caught_by("ops.sampler-batches", "full", extended=True)
class LargeBatchFiltersTheTop1024(FiltersSeeTheTop1024):
    def __call__(self, logits, rows, state):
        is_large = len(logits) >= 32 and self.spec > 2**15
        base = FiltersSeeTheTop1024 if is_large else PortableSampler
        return base.__call__(self, logits, rows, state)


@caught_by("ops.sampler-batches", "full", extended=True)
class OneVocabularyPathSkipsItsTail(PortableSampler):
    def __call__(self, logits, rows, state):
        is_seen = torch.arange(self.spec) < (2**15 if 2**15 < self.spec <= 2**16 else self.spec)
        return super().__call__(logits.where(is_seen, -torch.inf), rows, state)
