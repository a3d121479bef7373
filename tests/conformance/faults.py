"""A correct backend with graphs, built from the portable ops, and helpers to plant faults."""

from dataclasses import dataclass

import torch

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import (
    Backend,
    Executor,
    Graph,
    GraphCapturer,
    MemoryReading,
    Model,
    Op,
    Plugins,
    Probe,
    hookimpl,
    leaves,
    map_leaves,
)
from ferrule.backends.sdk_torch import TorchDevice, map_zeros, torch_dtype
from tests.conformance.plain_attention import PlainAttention

NAME = "faulty"
FAULTS = {}


class StaticGraph(Graph):
    """Imitates graph replay by copying inputs to static buffers and calling the function."""

    def __init__(self, capturer, key, function, inputs):
        self.capturer, self.key, self.function = capturer, key, function
        self.inputs = map_leaves(torch.clone, inputs)

    def run(self, params, state, inputs, live_rows):
        self.refresh(inputs, live_rows)
        return self.function(params, state, self.inputs)

    def refresh(self, inputs, live_rows):
        for static, new in zip(leaves(self.inputs), leaves(inputs), strict=True):
            static.copy_(new)


class StaticCapturer(GraphCapturer):
    replays_host_reads = True
    graph_class = StaticGraph

    def __init__(self, device):
        self.device = device

    def estimate(self, keys, step_bytes):
        return 0

    def capture(self, key, function, params, state, inputs):
        return self.graph_class(self, key, function, inputs)


class HostDevice(TorchDevice):
    def __init__(self):
        super().__init__("cpu")


class Accelerator(HostDevice):
    """A CPU device that poses as an accelerator with 512 MiB of its own memory."""

    total = 512 * 2**20

    def __init__(self):
        super().__init__()
        self.shares_host_memory = False
        self.peak = 0

    def zeros(self, shape, dtype):
        size = torch.Size(shape).numel() * torch_dtype(dtype).itemsize
        if self._held_bytes.total + size > self.total:
            raise self.exhausted()
        tensor = self.adopt(map_zeros(size)).view(torch_dtype(dtype)).view(shape)
        self.peak = max(self.peak, self._held_bytes.total)
        return tensor

    def exhausted(self):
        return torch.OutOfMemoryError("no room")

    def memory(self):
        held, peak, self.peak = self._held_bytes.total, self.peak, self._held_bytes.total
        return MemoryReading(self.total, self.total - held, held, peak)


class SoundBackend(PortableBackend):
    """The fault-free backend that the broken ones derive from."""

    name = NAME
    device_class = HostDevice
    capturer_class = StaticCapturer
    own_ops = ()

    def create_device(self, rank):
        return self.device_class()

    def create_capturer(self, device):
        return self.capturer_class(device)


class WholeExecutor(Executor):
    """Hides the shared runner, to stand for a backend that brings its own executor."""

    def __init__(self, inner):
        self.inner = inner
        self.slots = {}

    def load(self):
        self.inner.load()

    def plan_memory(self):
        return self.inner.plan_memory()

    def allocate(self, num_blocks, max_model_len):
        self.inner.allocate(num_blocks, max_model_len)

    def warm_up(self):
        self.inner.warm_up()

    def submit(self, plan):
        released = {*plan.finished, *plan.preempted}
        self.slots = {slot: id_ for slot, id_ in self.slots.items() if id_ not in released}
        for admission in plan.admitted:
            assert admission.slot not in self.slots, "the suite reused a slot without releasing it"
            self.slots[admission.slot] = admission.request_id
        return self.inner.submit(plan)

    def close(self):
        self.inner.close()


class WholeBackend(Backend):
    name = NAME
    contract_version = 1
    executor_class = WholeExecutor

    @classmethod
    def probe(cls):
        return Probe(available=True, detail="")

    def create_executor(self, plugins, rank):
        return self.executor_class(PortableBackend(self.config).create_executor(plugins, rank))


@dataclass(frozen=True)
class Fault:
    part: type
    caught_by: str
    profile: str
    extended: bool


def caught_by(check, profile="small", extended=False):
    """Registers a class as a planted fault that the named check must catch in `profile`.

    With `extended`, it is too slow for `make test`.
    """

    def register(part):
        FAULTS[part.__name__] = Fault(part, check, profile, extended)
        return part

    return register


def plugins_with(part):
    """Returns the installed plugins plus a backend whose only non-standard piece is `part`."""

    def variant(base, **members):
        return type(base.__name__, (base,), members)

    models = {}
    if issubclass(part, Op):
        backend = variant(SoundBackend, own_ops=[part])
    elif issubclass(part, Model):
        backend, models = SoundBackend, {part.architecture: part}
    elif issubclass(part, Backend):
        backend = part
    elif issubclass(part, Executor):
        backend = variant(WholeBackend, executor_class=part)
    elif issubclass(part, Graph):
        # These faults reach into the meta and the KV, so they need an attention of known layout.
        capturer = variant(StaticCapturer, graph_class=part)
        backend = variant(SoundBackend, capturer_class=capturer, own_ops=[PlainAttention])
    elif issubclass(part, GraphCapturer):
        backend = variant(SoundBackend, capturer_class=part, device_class=Accelerator)
    else:
        backend = variant(SoundBackend, device_class=part)

    class Plugin:
        @hookimpl
        def ferrule_register_backends(self):
            return [backend]

        @hookimpl
        def ferrule_register_models(self):
            return models

        @hookimpl
        def ferrule_register_ops(self):
            return [variant(op, name=NAME, priority=0) for op in getattr(backend, "own_ops", ())]

    plugins = Plugins.discover()
    plugins.add(NAME, Plugin())
    return plugins
