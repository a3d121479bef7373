"""The order of live sequences: which one is admitted next, and which gives way."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from operator import attrgetter

from ferrule.core.limits import StepLimits
from ferrule.core.sequence import Sequence

_RANK = attrgetter("rank")
_PLACE = attrgetter("priority", "ticket")
_SHARES = 8
"""A group's share is this fraction of the slots, or of the blocks."""
_LOOKAHEAD = 32
"""How many groups are searched for short prompts."""


@dataclass(eq=False, slots=True)
class _Group:
    """The live sequences of one client request. Both lists are sorted by rank."""

    priority: int
    arrived_at: int
    ticket: int
    """Its place in line among groups of its priority."""
    started_at: int | None = None
    turn_used: float = 0
    """The fraction of the engine that it has been admitted to since it took its ticket."""
    waiting: list[Sequence] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)


class FairQueue:
    """Holds the waiting and running sequences, in groups that are served by priority, then arrival.

    Among equal priorities, a group that holds its share lets later groups go first, and what it
    holds beyond that share is preempted first. A group that has been given the whole engine's
    worth of slots, of blocks or of a step's tokens goes to the back of the line. Short of that its
    sequences stay together, so that samples find their prompt in the prefix cache.
    """

    def __init__(self, limits: StepLimits, num_blocks: int) -> None:
        num_slots, self._step_tokens = limits.capacity, limits.max_tokens
        self._num_slots, self._num_blocks = num_slots, max(1, num_blocks)
        self._slot_share, self._block_share = max(1, num_slots // _SHARES), num_blocks // _SHARES
        self._clock = count()
        self._groups: dict[tuple[int, int], _Group] = {}
        self._line: deque[_Group] = deque()  # those with a waiting sequence
        self._crowded: dict[_Group, None] = {}  # those with several running
        self.running: list[Sequence] = []  # by rank
        self.num_waiting = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.group not in self._groups:
            now = next(self._clock)
            self._groups[sequence.group] = _Group(sequence.priority, now, now)
        self._join_line(sequence)

    def start(self, sequence: Sequence, new_tokens: int) -> None:
        """Move an admitted sequence to the running. It brings `new_tokens` of prompt to compute."""
        group = self._groups[sequence.group]
        self._leave_line(sequence)
        sequence.admitted_at = next(self._clock)
        if group.started_at is None:
            group.started_at = sequence.admitted_at
        insort(self.running, sequence, key=_RANK)
        insort(group.running, sequence, key=_RANK)
        if len(group.running) > 1:
            self._crowded[group] = None
        # A turn's first prompt is free, or a long one would be parted from its samples.
        steps = new_tokens / self._step_tokens if group.turn_used else 0
        blocks = sequence.num_own_blocks / self._num_blocks
        group.turn_used += max(1 / self._num_slots, blocks, steps)
        if group.turn_used >= 1 and group.waiting:
            del self._line[bisect_left(self._line, _PLACE(group), key=_PLACE)]
            group.ticket, group.turn_used = next(self._clock), 0
            insort(self._line, group, key=_PLACE)

    def requeue(self, sequence: Sequence) -> None:
        self._leave_running(sequence)
        self._join_line(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._leave_line if sequence.slot is None else self._leave_running)(sequence)
        group = self._groups[sequence.group]
        if not group.waiting and not group.running:
            del self._groups[sequence.group]

    def candidates(self) -> list[Sequence]:
        """Whom to admit next and, if that passes the head of the line, the head as a fallback."""
        if not self._line:
            return []
        head = chosen = self._line[0]
        for group in self._line:  # few groups can hold a share at once, so this is short
            if group.priority != head.priority:
                break
            if not self._holds_its_share(group):
                chosen = group
                break
            if len(group.running) < len(chosen.running):
                chosen = group
        return [head.waiting[0]] if chosen is head else [chosen.waiting[0], head.waiting[0]]

    def is_in_backlog(self, sequence: Sequence, earlier: Sequence) -> bool:
        """Whether its group has several waiting, and was in line when the other's began."""
        group, started_at = self._groups[sequence.group], self._groups[earlier.group].started_at
        return len(group.waiting) > 1 and (started_at is None or group.arrived_at < started_at)

    def near_the_front(self, priority: int) -> list[Sequence]:
        """The next sequence of each of the first groups of this priority that are within share."""
        return [
            group.waiting[0]
            for group in islice(self._line, _LOOKAHEAD)
            if group.priority == priority and not self._holds_its_share(group)
        ]

    def next_sibling(self, sequence: Sequence) -> Sequence | None:
        """The next waiting sequence of the same group, while that group is within its share."""
        group = self._groups[sequence.group]
        return group.waiting[0] if group.waiting and not self._holds_its_share(group) else None

    def may_have_victims(self, priority: int) -> bool:
        """A quick test: if false, `victims_for` a sequence of this priority is empty."""
        return bool(self._crowded or (self.running and self.running[-1].priority > priority))

    def worst_running(self) -> Sequence:
        """The one to preempt when generation runs out of blocks. Never the best-ranked of many."""
        last = self.running[-1]
        return next((sequence for _, sequence in self._surplus(last.priority)), last)

    def victims_for(self, newcomer: Sequence) -> Iterator[Sequence]:
        """The running sequences that must give way to a waiting one, in the order to take them."""
        yield from self._outranked_by(newcomer.priority)
        group = self._groups[newcomer.group]
        if self._holds_its_share(group):
            return
        for index, sequence in self._surplus(newcomer.priority):
            # What was admitted while this group waited came fairly. So no two swap for ever.
            if index > len(group.running) and sequence.admitted_at < group.arrived_at:
                yield sequence

    def _outranked_by(self, priority: int) -> Iterator[Sequence]:
        end = len(self.running)
        while end and (worst := self.running[end - 1].priority) > priority:
            start = bisect_left(self.running, (worst,), key=_RANK)
            surplus = [sequence for _, sequence in self._surplus(worst)]
            yield from dict.fromkeys([*surplus, *reversed(self.running[start:end])])
            end = start

    def _surplus(self, priority: int) -> list[tuple[int, Sequence]]:
        """What groups run beyond their share, each with its index in its group, highest first."""
        surplus = []
        for group in self._crowded:
            if group.priority != priority:
                continue
            blocks = 0
            for index, sequence in enumerate(group.running[1:], 1):
                blocks += sequence.num_own_blocks
                if index >= self._slot_share or blocks > self._block_share:
                    surplus.append((index, sequence))
        return sorted(surplus, key=lambda pair: (pair[0], pair[1].rank), reverse=True)

    def _holds_its_share(self, group: _Group) -> bool:
        """Its first sequence's blocks do not count: any request may have one of full length."""
        return len(group.running) >= self._slot_share or self._block_share < sum(
            sequence.num_own_blocks for sequence in group.running[1:]
        )

    def _join_line(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        if not group.waiting:
            insort(self._line, group, key=_PLACE)
        insort(group.waiting, sequence, key=_RANK)
        self.num_waiting += 1

    def _leave_line(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        del group.waiting[bisect_left(group.waiting, sequence.rank, key=_RANK)]
        if not group.waiting:
            del self._line[bisect_left(self._line, _PLACE(group), key=_PLACE)]
        self.num_waiting -= 1

    def _leave_running(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        for sequences in (self.running, group.running):
            del sequences[bisect_left(sequences, sequence.rank, key=_RANK)]
        if len(group.running) == 1:
            del self._crowded[group]
