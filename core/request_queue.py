"""The queue of live sequences, which decides who is admitted next and who is preempted."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from ferrule.core.limits import StepLimits
from ferrule.core.sequence import Sequence

_SORT_KEY = attrgetter("sort_key")
_QUEUE_ORDER = attrgetter("priority", "queued_at")
_QUOTA_DIVISOR = 8
"""The divisor that turns the number of slots, or of blocks, into one group's quota."""
_LOOKAHEAD = 32
"""The number of waiting groups that are searched for short prompts."""


@dataclass(eq=False, slots=True)
class _Group:
    """The live sequences of one client request. Both lists are ordered by `sort_key`."""

    priority: int
    arrived_at: int
    queued_at: int
    """The time that the group last joined the back of the queue. It orders equal priorities."""
    started_at: int | None = None
    turn_used: float = 0
    """The fraction of the engine that the group has been given since `queued_at`."""
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)


class FairQueue:
    """Holds the waiting and running sequences, in groups that are served by priority, then arrival.

    A group is the samples and prompts of one client request. Among equal priorities, a group that
    is at its quota lets later groups go first, and what it holds over the quota is preempted first.
    A group that has been given the whole engine's worth of slots, of blocks or of a step's tokens
    goes to the back of the queue. Until then its sequences stay together, so that samples find
    their prompt in the prefix cache.
    """

    def __init__(self, limits: StepLimits, num_blocks: int) -> None:
        num_slots, self._step_tokens = limits.capacity, limits.max_tokens
        self._num_slots, self._num_blocks = num_slots, max(1, num_blocks)
        self._slot_quota = max(1, num_slots // _QUOTA_DIVISOR)
        self._block_quota = num_blocks // _QUOTA_DIVISOR
        self._clock = count()
        self._groups: dict[tuple[int, int], _Group] = {}
        self._waiting_groups: deque[_Group] = deque()  # groups with a waiting sequence
        self._parallel_groups: dict[_Group, None] = {}  # groups with several running
        self.running: list[Sequence] = []  # ordered by `sort_key`
        self.num_waiting = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.group not in self._groups:
            now = next(self._clock)
            self._groups[sequence.group] = _Group(sequence.priority, now, now)
        self._add_waiting(sequence)

    def start(self, sequence: Sequence, new_tokens: int) -> None:
        """Moves an admitted sequence to the running list, and charges its group for it."""
        group = self._groups[sequence.group]
        self._remove_waiting(sequence)
        sequence.admitted_at = next(self._clock)
        if group.started_at is None:
            group.started_at = sequence.admitted_at
        insort(self.running, sequence, key=_SORT_KEY)
        insort(group.running, sequence, key=_SORT_KEY)
        if len(group.running) > 1:
            self._parallel_groups[group] = None
        # A turn's first prompt is free, or a long one would be parted from its samples.
        steps = new_tokens / self._step_tokens if group.turn_used else 0
        blocks = sequence.num_own_blocks / self._num_blocks
        group.turn_used += max(1 / self._num_slots, blocks, steps)
        if group.turn_used >= 1 and group.waiting:
            del self._waiting_groups[
                bisect_left(self._waiting_groups, _QUEUE_ORDER(group), key=_QUEUE_ORDER)
            ]
            group.queued_at, group.turn_used = next(self._clock), 0
            insort(self._waiting_groups, group, key=_QUEUE_ORDER)

    def requeue(self, sequence: Sequence) -> None:
        self._remove_running(sequence)
        self._add_waiting(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._remove_waiting if sequence.slot is None else self._remove_running)(sequence)
        group = self._groups[sequence.group]
        if not group.waiting and not group.running:
            del self._groups[sequence.group]

    def candidates(self) -> list[Sequence]:
        """Returns the sequence to admit next, followed by the queue's head if that differs."""
        if not self._waiting_groups:
            return []
        head = chosen = self._waiting_groups[0]
        for group in self._waiting_groups:  # short, as few groups can be at quota
            if group.priority != head.priority:
                break
            if not self._is_at_quota(group):
                chosen = group
                break
            if len(group.running) < len(chosen.running):
                chosen = group
        return [head.waiting[0]] if chosen is head else [chosen.waiting[0], head.waiting[0]]

    def is_in_backlog(self, sequence: Sequence, earlier: Sequence) -> bool:
        """Whether a group with several waiting sequences arrived before `earlier`'s started."""
        group, started_at = self._groups[sequence.group], self._groups[earlier.group].started_at
        return len(group.waiting) > 1 and (started_at is None or group.arrived_at < started_at)

    def lookahead(self, priority: int) -> list[Sequence]:
        """Returns the next sequence of each leading group of this priority that is under quota."""
        return [
            group.waiting[0]
            for group in islice(self._waiting_groups, _LOOKAHEAD)
            if group.priority == priority and not self._is_at_quota(group)
        ]

    def next_in_group(self, sequence: Sequence) -> Sequence | None:
        """Returns the next waiting sequence of the same group, if the group is under quota."""
        group = self._groups[sequence.group]
        return group.waiting[0] if group.waiting and not self._is_at_quota(group) else None

    def may_have_victims(self, priority: int) -> bool:
        """Whether a sequence of this priority might preempt any. A cheap test before a search."""
        return bool(
            self._parallel_groups or (self.running and self.running[-1].priority > priority)
        )

    def next_victim(self) -> Sequence:
        """Returns the sequence to preempt when decoding runs out of blocks.

        It is the first by `sort_key` only if no other is running.
        """
        last = self.running[-1]
        return next((sequence for _, sequence in self._over_quota(last.priority)), last)

    def victims_for(self, waiting: Sequence) -> Iterator[Sequence]:
        """Yields the running sequences that a waiting one may preempt, best victim first."""
        yield from self._less_urgent_than(waiting.priority)
        group = self._groups[waiting.group]
        if self._is_at_quota(group):
            return
        for index, sequence in self._over_quota(waiting.priority):
            # Sparing what was admitted while this group waited stops two from swapping for ever.
            if index > len(group.running) and sequence.admitted_at < group.arrived_at:
                yield sequence

    def _less_urgent_than(self, priority: int) -> Iterator[Sequence]:
        end = len(self.running)
        while end and (last_priority := self.running[end - 1].priority) > priority:
            start = bisect_left(self.running, (last_priority,), key=_SORT_KEY)
            over_quota = [sequence for _, sequence in self._over_quota(last_priority)]
            yield from dict.fromkeys([*over_quota, *reversed(self.running[start:end])])
            end = start

    def _over_quota(self, priority: int) -> list[tuple[int, Sequence]]:
        """Returns the sequences that run over their group's quota, latest in their group first.

        Each comes with its index among its group's running sequences.
        """
        over_quota = []
        for group in self._parallel_groups:
            if group.priority != priority:
                continue
            blocks = 0
            for index, sequence in enumerate(group.running[1:], 1):
                blocks += sequence.num_own_blocks
                if index >= self._slot_quota or blocks > self._block_quota:
                    over_quota.append((index, sequence))
        return sorted(over_quota, key=lambda pair: (pair[0], pair[1].sort_key), reverse=True)

    def _is_at_quota(self, group: _Group) -> bool:
        """Whether a group runs with its whole quota of slots or of blocks.

        Its first sequence's blocks do not count, since any request may have one of full length.
        """
        return len(group.running) >= self._slot_quota or self._block_quota < sum(
            sequence.num_own_blocks for sequence in group.running[1:]
        )

    def _add_waiting(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        if not group.waiting:
            insort(self._waiting_groups, group, key=_QUEUE_ORDER)
        insort(group.waiting, sequence, key=_SORT_KEY)
        self.num_waiting += 1

    def _remove_waiting(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        del group.waiting[bisect_left(group.waiting, sequence.sort_key, key=_SORT_KEY)]
        if not group.waiting:
            del self._waiting_groups[
                bisect_left(self._waiting_groups, _QUEUE_ORDER(group), key=_QUEUE_ORDER)
            ]
        self.num_waiting -= 1

    def _remove_running(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        for sequences in (self.running, group.running):
            del sequences[bisect_left(sequences, sequence.sort_key, key=_SORT_KEY)]
        if len(group.running) == 1:
            del self._parallel_groups[group]
