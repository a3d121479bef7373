"""A backend like an ahead-of-time compiler's: its memory is its own, and no op runs eagerly."""

from contextlib import contextmanager
from itertools import count

from ferrule.backends import sdk
from ferrule.backends.portable.backend import PortableBackend
from tests.conformance.faults import NAME, Accelerator

_PROGRAMS, _program_ids = {}, count()
"""What a serialised graph stands for. So a graph can be loaded only by the process that made it."""


class StrictDevice(Accelerator):
    """An accelerator whose ops raise outside a graph. Other processes hold `held_by_others`."""

    held_by_others = 0
    in_graph = False

    def memory(self):
        reading = super().memory()
        free = reading.free - self.held_by_others
        return sdk.MemoryReading(reading.total, free, reading.held, reading.peak)

    @contextmanager
    def running_graph(self):
        self.in_graph = True
        try:
            yield
        finally:
            self.in_graph = False


class StrictOp:
    def __init__(self, op):
        self.op = op

    def __getattr__(self, name):
        return getattr(self.op, name)

    def __call__(self, *arguments):
        assert self.op.device.in_graph, f"{self.op.kind} was called outside a graph"
        return self.op(*arguments)


class StrictGraph(sdk.Graph):
    """Calls its function again, but only on arrays of the shapes and types that it was made for."""

    def __init__(self, device, function, shapes):
        self.device, self.function, self.shapes = device, function, shapes

    def run(self, params, state, inputs, live_rows):
        assert shapes_of(params, state, inputs) == self.shapes
        with self.device.running_graph():
            return self.function(params, state, inputs)


def shapes_of(*trees):
    return [(leaf.shape, leaf.dtype) for leaf in sdk.leaves(trees)]


class StrictCapturer(sdk.GraphCapturer):
    replays_host_reads = True

    def __init__(self, device):
        self.device = device

    def estimate(self, keys, step_bytes):
        return 2**20

    def adapt(self, op):
        return StrictOp(op)

    def capture(self, key, function, params, state, inputs):
        graph = StrictGraph(self.device, function, shapes_of(params, state, inputs))
        graph.run(params, state, inputs, live_rows=0)  # as the contract allows
        return graph

    def serialize(self, graph):
        _PROGRAMS[name := b"program %d" % next(_program_ids)] = graph
        return name

    def deserialize(self, data, params, state, inputs):
        return _PROGRAMS[data]


class StrictBackend(PortableBackend):
    name = NAME
    device_class = StrictDevice
    capturer_class = StrictCapturer
    own_ops = ()

    def capabilities(self):
        claims = {"dtypes": ("float32",), "collectives": True, "caches_graphs": True}
        return sdk.Capabilities(eager_fallback=False, eager_ops=False, **claims)

    def defaults(self):
        return sdk.Defaults(max_num_seqs=2, max_num_batched_tokens=32)

    def buckets(self, settings):
        limits, width = settings.limits, sdk.full_table_width(settings)
        prompts = sdk.StepShape(limits.max_tokens, limits.capacity, width, decode_only=False)
        return [*sdk.decode_buckets(settings), prompts]

    def create_device(self, rank):
        return self.device_class()

    def create_capturer(self, device):
        return self.capturer_class(device)


@sdk.hookimpl
def ferrule_register_backends():
    return [StrictBackend]
