"""Times one call of an op on any device: asynchronous, lazy, compiled or plain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, cycle
from math import ceil
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ferrule.core.contract.graphs import GraphCapturer, GraphKey, StepFunction
from ferrule.core.contract.ops import Linear, LinearSpec, Ops
from ferrule.core.tree import Tree, leaves, map_leaves

Launch = Callable[[], Tree]
"""Issues some work, and returns its results without waiting for them."""

WORKING_SET_BYTES = 2**28
"""The bytes of weights or KV that an op cycles through, so that no cache holds them."""

_CALLS = 32
"""The calls in one launch, which share its overhead as the ops of a step do."""
_STATEFUL_CALLS = 8
"""The same for attention and the sampler, which are slow to run and to compile."""
_MAX_COPIES = 128
_LAUNCH_SECONDS = 0.1
"""The longest launch of several calls. An op that needs longer for its copies is not held up by
memory, so a few copies time it as well."""
_SAMPLE_SECONDS = 0.02
_SAMPLES = 5
_PROBE_SHAPE = 64, 512


@dataclass(eq=False)
class State:
    """An argument that the op updates and returns last. The call may donate the old value."""

    value: Tree


@dataclass(eq=False)
class Copies:
    """An argument that is another array in each layer of a real step, and so is never in cache."""

    make: Callable[[int], Tree]
    num_bytes: int = 0
    """The size of one copy. With 0, all `limit` copies are used."""
    limit: int = _MAX_COPIES
    is_input: bool = False
    """Whether it is a step's input, which a graph takes anew in each run. Weights stay fixed."""
    made: dict[int, Tree] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Tree:
        if index not in self.made:
            self.made[index] = self.make(index)
        return self.made[index]

    def keep_first(self) -> None:
        self.made = {0: self[0]}

    def needed(self, working_set_bytes: int) -> int:
        return max(1, min(self.limit, ceil(working_set_bytes / max(self.num_bytes, 1))))


class OpCall(NamedTuple):
    """An op with the arguments of one call. Any may be a `State` or hold `Copies`."""

    op: Callable[..., Tree]
    arguments: tuple[Tree, ...]
    live_rows: int
    in_graph: bool

    @property
    def state(self) -> State | None:
        return next((each for each in self.arguments if isinstance(each, State)), None)

    @property
    def copies(self) -> list[Copies]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Copies)]


class Timer:
    """Launches calls as the runner would, in a graph or eagerly, and times them.

    A thorough timer repeats each call. A quick one, for simulators, takes the better of two.
    """

    def __init__(
        self,
        ops: Ops[Any],
        capturer: GraphCapturer | None,
        is_thorough: bool,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self._ops, self._capturer, self._clock = ops, capturer, clock
        self._is_thorough = is_thorough
        self._graph_numbers = count()
        self._is_lazy = cache(self._probe_laziness)
        self._prunes = cache(self._probe_pruning)

    def launcher(
        self,
        function: StepFunction,
        state: State | None,
        turns: Sequence[tuple[Tree, Tree]],
        live_rows: int,
        in_graph: bool,
    ) -> Launch:
        """Returns a launch of `function`, which takes each pair of params and inputs in turn."""
        held, remaining, graph = state or State(None), cycle(turns), None
        if in_graph and self._capturer:
            key = GraphKey(f"bench {next(self._graph_numbers)}", live_rows)
            params, inputs = turns[0]
            graph = self._capturer.capture(key, function, params, held.value, inputs)

        def launch() -> Tree:
            params, inputs = next(remaining)
            arguments = params, held.value, inputs
            outputs, held.value = (
                graph.run(*arguments, live_rows) if graph else function(*arguments)
            )
            return outputs

        return launch

    def repeater(self, call: OpCall, calls: int = 1, working_set_bytes: int = 0) -> Launch:
        """Returns a launch of `calls` calls. It gives a tuple of results, without the state."""
        op, state = call.op, call.state
        needed = {each: each.needed(working_set_bytes) for each in call.copies}
        varying = [each for each in call.arguments if isinstance(each, Copies) and each.is_input]
        keeps_all = calls > 1 and self._skips_unused_work(call.in_graph)

        def fixed(index: int, leaf: Any) -> Tree:
            if isinstance(leaf, Copies):
                return None if leaf.is_input else leaf[index % needed[leaf]]
            return None if leaf is state else leaf

        def function(params: Tree, carried: Tree, inputs: Tree) -> tuple[Tree, Tree]:
            results: list[Tree] = []
            for arguments, varied in zip(params, inputs, strict=True):
                arguments = list(arguments)
                for position, value in zip(open_positions, (*varied, carried), strict=False):
                    arguments[position] = value
                result = op(*arguments)
                if state:
                    result, carried = result[:-1], result[-1]
                results = [*results, result] if keeps_all else [result]
            return tuple(results), carried

        identities = list(map(id, call.arguments))
        open_positions = [identities.index(id(each)) for each in (*varying, state) if each]

        def turn(first: int) -> tuple[Tree, Tree]:
            # Each call has arguments of its own, even if they are the same arrays, so that a
            # compiler cannot merge calls. A recorded graph keeps the params of its capture.
            own = range(first, first + calls)
            params = [map_leaves(partial(fixed, index), call.arguments) for index in own]
            inputs = [tuple(each[index % needed[each]] for each in varying) for index in own]
            return tuple(params), tuple(inputs)

        num_copies = max((needed[each] for each in varying), default=1)
        turns = list(map(turn, range(0, num_copies, calls)))
        return self.launcher(function, state, turns, call.live_rows, call.in_graph)

    def seconds(
        self, call: OpCall, once: Launch, result_bytes: int, working_set_bytes: int
    ) -> float:
        """Returns the best time of one call. `once` launches it alone, and has run before."""
        is_lazy = self._is_lazy(call.in_graph)
        seconds = self._best(once, is_lazy, samples=2)
        if seconds >= _LAUNCH_SECONDS or not self._is_thorough:
            return seconds
        if call.state and self._skips_unused_work(call.in_graph):
            # Free to reorder calls, the device would copy the state that one reads and the next
            # writes. In a real step each layer has its own.
            launch = self.repeater(call, 1, working_set_bytes)
            self._best(launch, is_lazy)  # on the copy that the cache already holds
            samples = max(2, min(_CALLS, int(_LAUNCH_SECONDS / seconds)))
            return self._best(launch, is_lazy, samples)
        copies = [each.needed(working_set_bytes) for each in call.copies if not each.is_input]
        wanted = max([_STATEFUL_CALLS if call.state else _CALLS, *copies])
        most_results = max(1, WORKING_SET_BYTES // max(result_bytes, 1))  # alive at once
        calls = min(wanted, most_results, ceil(_LAUNCH_SECONDS / seconds))
        launch = self.repeater(call, calls, working_set_bytes)
        self._best(launch, is_lazy)  # a first run may compile, and touch new pages
        seconds = self._best(launch, is_lazy)
        runs = ceil(_SAMPLE_SECONDS / seconds)
        if is_lazy:
            runs = min(runs, most_results // calls)
        samples = _SAMPLES if seconds < _LAUNCH_SECONDS / 2 else 2
        return self._best(launch, is_lazy, samples, runs) / calls

    def _best(self, launch: Launch, is_lazy: bool, samples: int = 1, runs: int = 1) -> float:
        """Times `runs` launches to their end, `samples` times. Returns the seconds of a launch."""
        issuing, totals, copying = [], [], []
        for _ in range(samples):
            kept: list[Tree] = []
            began = self._clock()
            for _ in range(runs):
                kept.append(launch())
                if not is_lazy:  # work ends in the order of issue, so the last result ends it all
                    kept = [kept[-1][-1]]
            issuing.append(self._clock() - began)
            # Only a download waits on every device. A second one measures the copy alone.
            totals.append(issuing[-1] + self._download_seconds(tuple(kept)))
            copying.append(self._download_seconds(tuple(kept)))
        # The least difference would instead pick the sample whose second download was held up.
        return max(min(totals) - min(copying), min(issuing)) / runs

    def _download_seconds(self, tree: Tree) -> float:
        began = self._clock()
        self._ops.device.download(tree).wait()
        return self._clock() - began

    def _skips_unused_work(self, in_graph: bool) -> bool:
        """Whether every result must be returned. A recorded graph would copy each one out."""
        return self._is_lazy(in_graph) or (in_graph and self._prunes())

    def _probe_laziness(self, in_graph: bool) -> bool:
        """Finds whether a launch's work waits for its own download, though a later one is done."""
        if not self._is_thorough:
            return True  # which is right for any device, and only costs downloads
        launch, totals, firsts, seconds = self._chain(-1, in_graph), [], [], []
        for _ in range(_SAMPLES):
            earlier, began = launch(), self._clock()
            self._download_seconds(launch())
            totals.append(self._clock() - began)
            firsts.append(self._download_seconds(earlier))
            seconds.append(self._download_seconds(earlier))
        return min(firsts) - min(seconds) > (min(totals) - min(seconds)) / 4

    def _probe_pruning(self) -> bool:
        """Finds whether a graph leaves out the calls whose results it does not return."""
        first, last = (
            self._best(self._chain(returned, True), False, _SAMPLES, runs=2) for returned in (0, -1)
        )
        # The margin favours yes. That costs a copy of each result, and a wrong no hides the work.
        return first < last / 2

    def _chain(self, returned: int, in_graph: bool) -> Launch:
        """Returns a launch of matmuls that each read the last, which gives one's result."""
        ops, (rows, size) = self._ops, _PROBE_SHAPE
        linear: Linear[Any] = ops.get(Linear, LinearSpec(size, (size,)))
        x = ops.device.store(np.ones((rows, size), np.float32), ops.precision.activations)

        def function(params: Tree, state: None, inputs: None) -> tuple[Tree, None]:
            weight, x = params
            links = [x := linear(weight, x)[0] for _ in range(_CALLS)]
            return (links[returned],), state

        params = linear.pack([np.eye(size, dtype=np.float32)]), x
        return self.launcher(function, None, [(params, None)], rows, in_graph)
