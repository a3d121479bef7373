"""A backend with no device, and an oracle that says which tokens it should produce.

Its model is two layers of hashes over a paged store, so a token is right only if every key and
value behind it was written and read in the right place. It knows only what the plans tell it, and
raises `BrokenPlanError` for one that breaks the contract.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, product

from ferrule.core.cache_layout import ONE_GROUP, CacheGroup, CacheLayout, CachePool
from ferrule.core.config import EngineConfig, ModelSpec
from ferrule.core.contract.backend import Backend, BackendOptions, Capabilities, Probe
from ferrule.core.contract.executor import Executor, MemoryPlan, PendingStep
from ferrule.core.hooks import hookimpl
from ferrule.core.limits import UNLIMITED, StepLimits
from ferrule.core.plan import Admission, StateMove, StepOutput
from ferrule.core.plugins import Plugins
from ferrule.core.request import TokenLogprobs
from ferrule.core.startup import start_engine

VOCAB_SIZE = 64
EOS = 0
BYTES_PER_TOKEN = 16
SPEC = ModelSpec(
    architecture="Hashes",
    config={},
    weight_files=(),
    dtype="float32",
    vocab_size=VOCAB_SIZE,
    max_length=512,
    eos_token_ids=(EOS,),
)

_STATES = CachePool(ratio=0.5, base=1)
LAYOUTS = {
    "plain": ONE_GROUP,
    "window": CacheLayout((CacheGroup(window=3),)),
    "shared pool": CacheLayout(
        (CacheGroup(), CacheGroup(window=6), CacheGroup(window=1)), (CachePool(ratio=2.0, base=1),)
    ),
    "small window pool": CacheLayout(
        (CacheGroup(), CacheGroup(1, window=5)), (CachePool(), CachePool(ratio=0.1, base=12))
    ),
    "hybrid": CacheLayout((CacheGroup(), CacheGroup(1, is_recurrent=True)), (CachePool(), _STATES)),
    "one of each": CacheLayout(
        (CacheGroup(), CacheGroup(1, window=5), CacheGroup(2, is_recurrent=True)),
        (CachePool(), CachePool(ratio=0.75, base=2), _STATES),
    ),
}
"""The model has two layers for each cache group."""


class BrokenPlanError(AssertionError):
    """A step plan breaks the executor contract."""


def _require(condition, complaint):
    if not condition:
        raise BrokenPlanError(complaint)


def _attend(entries, window=None):
    """Stands in for causal attention: returns a hash of the entries that each position sees."""
    if window:
        return [
            hash(tuple(entries[max(0, at + 1 - window) : at + 1])) for at in range(len(entries))
        ]
    return _scan(0, entries)


def _scan(state, entries):
    """Stands in for a recurrent layer: returns its state after each entry."""
    return list(accumulate(entries, lambda *pair: hash(pair), initial=state))[1:]


def _score(hidden, token_id, num_top):
    top = [(hidden + offset) % VOCAB_SIZE for offset in range(num_top)]
    logprob = -(hash((hidden, token_id)) % 2**20) / 2**16
    return TokenLogprobs(token_id, logprob, 1, top, [-1.0 - rank for rank in range(num_top)])


def _sample(hidden, params, seed, history, num_output, stop_token_ids, mask):
    """Picks a token by hashing. `history` is the prompt, then `num_output` generated tokens."""
    allowed = [t for t in range(VOCAB_SIZE) if mask is None or mask[t // 8] >> t % 8 & 1]
    if num_output < params.min_tokens:
        allowed = [t for t in allowed if t not in stop_token_ids] or allowed
    noise = () if params.is_greedy else (seed, len(history))
    penalties = (num_output, *history) if params.has_penalties else ()
    return allowed[(hash((hidden, noise, penalties)) >> 16) % len(allowed)]


@dataclass
class Completion:
    token_ids: list = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list | None = None
    prompt_logprobs: list | None = None


def _allows_eos(constraint):
    return bool(constraint.allowed_tokens()[EOS // 8] >> EOS % 8 & 1)


def _without(mask, banned):
    """Clears the banned tokens from a mask, unless that would leave nothing but EOS."""
    bits = int.from_bytes(mask, "little") & ~sum(1 << token for token in banned)
    return bits.to_bytes(len(mask), "little") if bits & ~(1 << EOS) else mask


def _is_spent(budget, output):
    """Whether the output is still reasoning past its budget. An odd first token starts it."""
    if not (budget.is_begun or (output and output[0] % 2)):
        return False
    reasoning = output[not budget.is_begun :]
    return len(reasoning) >= budget.num_tokens and not any((t,) in budget.ends for t in reasoning)


def oracle(
    prompt,
    params,
    *,
    seed=0,
    max_model_len=SPEC.max_length,
    constraint=None,
    thinking_budget=None,
    poison=None,
    layout=ONE_GROUP,
):
    """Computes a request's expected `Completion` with no paging or batching."""

    def hidden_states(tokens):
        states = list(map(hash, enumerate(tokens)))
        for group in layout.groups:
            states = _attend(_attend(states, group.window), group.window)
        return states

    stops = {*params.stop_token_ids, *(() if params.ignore_eos else SPEC.eos_token_ids)}
    conditional = stops - {EOS} if constraint else set()
    stops -= conditional
    if poison in prompt:
        return Completion(finish_reason="error")
    done = Completion(logprobs=None if params.logprobs is None else [])
    if params.prompt_logprobs is not None:
        pairs = zip(hidden_states(prompt), prompt[1:], strict=False)
        done.prompt_logprobs = [_score(*pair, params.prompt_logprobs) for pair in pairs]
    tokens, output = list(prompt), done.token_ids
    while len(tokens) < max_model_len and len(output) != params.max_tokens:
        if poison in tokens:
            done.finish_reason = "error"
            return done
        hidden = hidden_states(tokens)[-1]
        mask = constraint and constraint.allowed_tokens()
        may_end, is_early = constraint and _allows_eos(constraint), len(output) < params.min_tokens
        if may_end and is_early:
            mask = _without(mask, conditional)
        if thinking_budget and _is_spent(thinking_budget, output):
            (end,) = thinking_budget.ending
            if not mask or mask[end // 8] >> end % 8 & 1:
                mask = (1 << end).to_bytes(VOCAB_SIZE // 8, "little")
        token = _sample(hidden, params, seed, tokens, len(output), stops, mask)
        tokens.append(token)
        output.append(token)
        if params.logprobs is not None:
            done.logprobs.append(_score(hidden, token, params.logprobs))
        if token in stops or (token in conditional and may_end and not is_early):
            done.finish_reason = "stop"
            return done
        if constraint:
            constraint.advance(token)
    done.finish_reason = "length"
    return done


class ShiftingConstraint:
    """A constraint that allows a quarter of the tokens, chosen by all those sampled so far."""

    def __init__(self):
        self._state = 0

    def allowed_tokens(self):
        return bytes([0b10001 << self._state % 4]) * (VOCAB_SIZE // 8)

    def advance(self, token_id):
        self._state = hash((self._state, token_id)) >> 16


@dataclass
class _Slot:
    admission: Admission
    tables: list
    """The block table of each group that has one, as a dict by index."""
    history: list
    """The admitted tokens, then those sampled here. The last is a generation row's input."""
    position: int | None = None
    """Where the next row starts. The first row is free to skip a cached prefix."""
    num_hit_blocks: int = 0
    has_overflowed: bool = False
    is_spoiled: bool = False
    move: StateMove | None = None
    """The blocks of state that its latest row used."""


class _Pending(PendingStep):
    def __init__(self, executor, plan, output, states):
        self.unsampled = states
        self.plan = plan
        self._executor = executor
        self.output = output

    def result(self):
        uncollected = self._executor.uncollected
        _require(self in uncollected, "a result was collected twice or out of order")
        _require(self.unsampled is None, "a result was collected before its masks came")
        self._executor.before_result(self.plan)
        del uncollected[: uncollected.index(self) + 1]
        return self.output


class DeviceFreeExecutor(Executor):
    """An executor whose model is made of hashes, and which checks every plan it is given.

    Tests may read `plans`, `seeds` and `calls`, and set `before_submit` and `before_result`.
    If `poison` is set to a token id, the KV of each row that holds or reads that token is NaN: that
    of its earlier positions too, as when attention masks by a weight of zero.
    """

    def __init__(self, backend):
        self._backend = backend
        self._limits = backend.settings.limits
        self._block_size = backend.settings.block_size
        self.takes_late_masks = backend.options.late_masks
        self.layout = LAYOUTS[backend.options.layout]
        self._paged = [group for group in self.layout.groups if not group.is_recurrent]
        self._layers = ({}, {})  # (pool, block, offset) -> entry, shared by the groups
        self._states = ({}, {})  # block -> state
        self._spoiled = set()  # places
        self.poison = None
        self.overflowed = set()  # request ids
        self.slots = {}
        self.uncollected = []
        self.plans = []
        self.seeds = {}
        self.calls = []
        self.before_submit = self.before_result = lambda plan: None

    def load(self):
        self.calls.append("load")

    def plan_memory(self):
        self.calls.append("plan_memory")
        config, bytes_per_block = self._backend.config, BYTES_PER_TOKEN * self._block_size
        budget = config.kv_cache_memory_bytes or 4096 * BYTES_PER_TOKEN
        num_blocks = config.num_kv_blocks or budget // bytes_per_block
        return MemoryPlan(num_blocks, bytes_per_block, layout=self.layout)

    def allocate(self, num_blocks, max_model_len):
        self.calls.append("allocate")
        self.num_blocks, self.max_model_len = num_blocks, max_model_len
        self._pool_sizes = self.layout.pool_sizes(num_blocks)

    def warm_up(self):
        self.calls.append("warm_up")

    def close(self):
        self.calls.append("close")

    def submit(self, plan):
        _require(self.calls[-1] == "warm_up", "a step before warmup or after closing")
        self.before_submit(plan)
        self.plans.append(plan)
        self._check_budgets(plan)
        self._update_slots(plan)
        self._place_rows(plan)
        self._check_writes(plan)
        self._move_states(plan)
        self.uncollected.append(_Pending(self, plan, *self._run(plan)))
        if plan.masks_follow:
            _require(self.takes_late_masks and not plan.token_masks, "masks must not follow")
        else:
            self.sample(plan.token_masks)
        return self.uncollected[-1]

    def _check_budgets(self, plan):
        limits, chunks = self._limits, plan.context_chunks + plan.last_chunks
        _require(plan.rows and all(row.length > 0 for row in plan.rows), "an empty step or row")
        _require(sum(row.length for row in plan.rows) <= limits.max_tokens, "too many tokens")
        _require(len(plan.rows) <= limits.max_sequences, "too many sequences")
        _require(len(chunks) <= limits.max_prefills, "too many prefills")
        _require(all(r.start % limits.chunk_alignment == 0 for r in chunks), "an unaligned chunk")
        _require(limits.mixed_phases or not (chunks and plan.generation), "mixed phases")
        _require(len({row.slot for row in plan.rows}) == len(plan.rows), "two rows in one slot")

    def _update_slots(self, plan):
        slot_of = {slot.admission.request_id: index for index, slot in self.slots.items()}
        for request_id in plan.preempted:
            _require(request_id in slot_of, "a request with no slot was preempted")
        for request_id in plan.finished + plan.preempted:
            self.slots.pop(slot_of.pop(request_id, None), None)
        for new in plan.admitted:
            _require(0 <= new.slot < self._limits.capacity, "a slot out of range")
            _require(new.slot not in self.slots, "an admission to an occupied slot")
            _require(slot_of.setdefault(new.request_id, new.slot) == new.slot, "admitted twice")
            _require(self.seeds.setdefault(new.request_id, new.seed) == new.seed, "a changed seed")
            _require(0 <= new.seed < 2**64, "a seed out of range")
            _require(all(0 <= t < VOCAB_SIZE for t in new.stop_token_ids), "a stop out of range")
            tables = [dict(enumerate(new.block_ids)) for _ in self._paged]
            self.slots[new.slot] = _Slot(new, tables, list(new.token_ids))
        if self.layout == ONE_GROUP:
            _require(not (plan.table_writes or plan.state_moves), "fields that were not claimed")
        for slot, group, start, block_ids in plan.table_writes:
            table = self.slots[slot].tables[group]
            _require(not table or start == max(table) + 1, "a gap or an overlap in a block table")
            table.update(enumerate(block_ids, start))

    def _place_rows(self, plan):
        for row in plan.rows:
            slot = self.slots.get(row.slot)
            _require(slot and slot.admission.request_id == row.request_id, "an unknown slot")
            end, prefill_length = row.start + row.length, len(slot.admission.token_ids)
            if slot.position is None:
                _require(row.start % self._block_size == 0, "part of a block was borrowed")
                _require(not (row.start and slot.admission.scores_prompt), "scores were skipped")
                slot.num_hit_blocks = row.start // self._block_size
            _require(slot.position in (None, row.start), "a gap or an overlap between rows")
            if row in plan.generation:
                belongs = row.length == 1 and prefill_length < end == len(slot.history)
            else:
                belongs = end == prefill_length if row in plan.last_chunks else end < prefill_length
            _require(belongs, "a row in the wrong list")
            _require(end <= self.max_model_len, "a row past the longest sequence")
            slot.position = end
            for group, table in zip(self._paged, slot.tables, strict=True):
                table.update(enumerate(row.new_block_ids, len(table)))
                for index in range(min(table), self._first_block(group, row.start)):
                    del table[index]
                least, most = (-(-n // self._block_size) for n in (end, max(end, prefill_length)))
                _require(
                    (least if group.window else most) <= max(table) + 1 <= most,
                    "too many or too few blocks",
                )
                _require(
                    min(table) == self._first_block(group, row.start), "no block to look back on"
                )
                _require(len(set(table.values())) == len(table), "a block twice in one table")
                pool = range(self._pool_sizes[group.pool])
                _require(all(block in pool for block in table.values()), "a block out of range")

    def _first_block(self, group, position):
        size = self._block_size
        return max(0, position - group.lookback(size)) // size if group.window else 0

    def _check_writes(self, plan):
        # Only a request admitted in this very step may borrow a block that is still being written.
        newcomers, starts = (
            {new.slot for new in plan.admitted},
            {r.slot: r.start for r in plan.rows},
        )
        holders = Counter(
            (group.pool, block)
            for number, slot in self.slots.items()
            for group, table in zip(self._paged, slot.tables, strict=True)
            for index, block in table.items()
            if index >= self._first_block(group, starts.get(number, slot.position))
            and (index >= slot.num_hit_blocks or number not in newcomers)
        )
        for row in plan.rows:
            for pool, block, _ in self._all_places(row, row.start):
                _require(holders[pool, block] == 1, "a write to a block that another request holds")

    def _move_states(self, plan):
        moves = {move.slot: move for move in plan.state_moves}
        if not self.layout.groups[-1].is_recurrent:
            return
        for row in plan.rows:
            slot, move = self.slots[row.slot], moves.pop(row.slot, None)
            _require(move or slot.move, "a row with no state")
            slot.move = move or StateMove(row.slot, slot.move.target, slot.move.target, -1, 0)
            _require(0 <= slot.move.snapshot_length <= row.length, "a snapshot outside its row")
        _require(not moves, "a move with no row")
        used = [self.slots[row.slot].move for row in plan.rows]
        written = [slot.move.target for slot in self.slots.values()]
        written += [move.snapshot for move in used if move.snapshot_length]
        borrowed = {move.source for move in used if move.source != move.target}
        _require(len({*written} - borrowed) == len(written), "a write to a state that another uses")
        _require(
            all(0 <= block < self._pool_sizes[-1] for block in written), "a state out of range"
        )

    def _places(self, row, index, first):
        """Returns where a group keeps a row's sequence, from `first` or the edge of its window."""
        group, table, size = (
            self._paged[index],
            self.slots[row.slot].tables[index],
            self._block_size,
        )
        first = max(first, row.start + 1 - group.window) if group.window else first
        positions = range(first, row.start + row.length)
        return [(group.pool, table[at // size], at % size) for at in positions]

    def _all_places(self, row, first):
        return [at for index in range(len(self._paged)) for at in self._places(row, index, first)]

    def _forward(self, rows):
        hidden = {}
        for row in rows:
            tokens = self.slots[row.slot].history[row.start : row.start + row.length]
            hidden[row] = list(map(hash, enumerate(tokens, row.start)))
        for (index, group), store in product(enumerate(self._paged), self._layers):
            for row in rows:
                store.update(zip(self._places(row, index, row.start), hidden[row], strict=True))
            for row in rows:
                entries = [store.get(place) for place in self._places(row, index, 0)]
                _require(None not in entries, "a read of KV that was never written")
                hidden[row] = _attend(entries, group.window)[-row.length :]
        for store, row in product(self._states, rows):
            if move := self.slots[row.slot].move:
                _require(move.source in (-1, *store), "a read of a state that was never written")
                hidden[row] = _scan(0 if move.source < 0 else store[move.source], hidden[row])
                store[move.target] = hidden[row][-1]
                if move.snapshot_length:
                    store[move.snapshot] = hidden[row][move.snapshot_length - 1]
        return hidden

    def _spread_poison(self, plan):
        """Marks the KV that the poison token spoils, and returns the sampled requests affected."""
        for row in plan.rows:
            self._spoiled.difference_update(self._all_places(row, row.start))
        reached = set()
        for row in sorted(plan.rows, key=lambda row: row.start):
            slot = self.slots[row.slot]
            read, written = self._all_places(row, 0), self._all_places(row, row.start)
            if slot.move:
                read.append(slot.move.source)
                written += {slot.move.target, slot.move.snapshot} - {-1}
            has_poison = self.poison in slot.history[: row.start + row.length]
            # Once spoiled it stays so, even if a window has moved past the cause.
            slot.is_spoiled |= has_poison or not self._spoiled.isdisjoint(read)
            if slot.is_spoiled:
                self._spoiled.update(written)
                reached.add(row.request_id)
            else:
                self._spoiled.difference_update(written)
        self.overflowed |= reached
        return tuple(row.request_id for row in plan.sampled_rows if row.request_id in reached)

    def _run(self, plan):
        states, output = self._forward(plan.rows), StepOutput([])
        if self.poison is not None:
            output = StepOutput([], non_finite=self._spread_poison(plan))
        for row in plan.context_chunks + plan.last_chunks:
            admission = self.slots[row.slot].admission
            if admission.scores_prompt:
                targets = admission.token_ids[row.start + 1 : admission.num_prompt_tokens]
                output.prompt_logprobs[row.request_id] = [
                    _score(*pair, admission.params.prompt_logprobs)
                    for pair in zip(states[row], targets, strict=False)
                ]
        return output, states

    def sample(self, token_masks):
        pending, masks = self.uncollected[-1], dict(token_masks)
        plan, output, states, pending.unsampled = (
            pending.plan,
            pending.output,
            pending.unsampled,
            None,
        )
        _require(states is not None, "a step was sampled twice")
        masked = Counter(slot for slot, _ in token_masks)
        _require(masked <= Counter(r.slot for r in plan.sampled_rows), "a mask with no sampled row")
        for row in plan.sampled_rows:
            slot, hidden = self.slots[row.slot], states[row][-1]
            admission, params = slot.admission, slot.admission.params
            num_output = len(slot.history) - admission.num_prompt_tokens
            stops, mask = admission.stop_token_ids, masks.get(row.slot)
            token = _sample(hidden, params, admission.seed, slot.history, num_output, stops, mask)
            if self.poison is not None and row.request_id in output.non_finite:
                token, slot.has_overflowed = (token + 1) % VOCAB_SIZE, True
            slot.history.append(token)
            output.token_ids.append([token])
            if params.logprobs is not None:
                output.logprobs[row.request_id] = [_score(hidden, token, params.logprobs)]


class DeviceFreeBackend(Backend):
    name = "device-free"
    contract_version = 1

    class Options(BackendOptions):
        max_tokens: int = UNLIMITED
        max_sequences: int = UNLIMITED
        max_prefills: int = UNLIMITED
        chunk_alignment: int = 1
        mixed_phases: bool = True
        can_overlap: bool = True
        late_masks: bool = True
        layout: str = "plain"

    @classmethod
    def probe(cls):
        return Probe(available=True, detail="needs no device")

    def capabilities(self):
        return Capabilities(dtypes=("float32",), overlap=self.options.can_overlap)

    def step_limits(self):
        return StepLimits(
            **self.options.model_dump(exclude={"can_overlap", "late_masks", "layout"})
        )

    def create_executor(self, plugins, rank):
        return DeviceFreeExecutor(self)


class BackendPlugin:
    """A plugin that brings the given backends."""

    def __init__(self, *backends):
        self._backends = backends

    @hookimpl
    def ferrule_register_backends(self):
        return self._backends


def device_free_config(**options):
    """Returns a config for the device-free backend. Step limits go in `backend_options`."""
    defaults = {"model": "hashes", "device": DeviceFreeBackend.name, "spec": SPEC, "seed": 0}
    return EngineConfig(**defaults | options)


def start_device_free(backend=DeviceFreeBackend, **options):
    plugins = Plugins()
    plugins.add("tests:device-free", BackendPlugin(backend))
    return start_engine(device_free_config(**options), plugins)
