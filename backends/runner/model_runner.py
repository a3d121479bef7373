"""The base of the model runners, which execute the scheduler's plans on a backend's device."""

import gc
import logging
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from ferrule.backends.runner import memory
from ferrule.backends.runner.activations import estimate_activations, measure_activations
from ferrule.backends.runner.buckets import full_table_width
from ferrule.backends.runner.graph_manager import GraphManager, may_run_eagerly
from ferrule.backends.runner.input_batch import InputBatch, InputBuilder
from ferrule.backends.runner.launcher import Launcher
from ferrule.backends.runner.model_caches import plan_caches
from ferrule.backends.runner.op_table import OpCheck, OpClass, OpTable
from ferrule.backends.runner.quantization import (
    check_flags_are_obeyed,
    packed_formats,
    report_dequantized,
)
from ferrule.backends.runner.self_check.check import SelfCheck
from ferrule.backends.runner.self_check.graphs import serve_trial_requests
from ferrule.backends.runner.slots import SlotTable
from ferrule.backends.runner.warmup import RunnerWarmup, run_one_request, run_tasks
from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.config import check_tensor_parallel_size
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, HostArray
from ferrule.core.contract.executor import Executor, ExecutorCounters, MemoryPlan, PendingStep
from ferrule.core.contract.graphs import GraphKey, StepShape
from ferrule.core.contract.model import Model, Weights
from ferrule.core.contract.ops import Ops
from ferrule.core.contract.warmup import CAPTURE_ORDER, WarmupTask
from ferrule.core.disk_cache import cache_folder
from ferrule.core.plan import StepPlan
from ferrule.core.plugins import Plugins
from ferrule.core.tree import Tree
from ferrule.models.loader import open_weights

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

logger = logging.getLogger(__name__)

_SMALLER_STEPS = "Lower --max-num-batched-tokens or --max-num-seqs"
_SMALLER_CACHE = "Lower --gpu-memory-utilization, --num-kv-blocks or --kv-cache-memory-bytes"


class ModelRunner(Executor):
    """Base runner: chooses ops, loads weights, sizes the KV cache and warms up."""

    _has_decode_steps: ClassVar[bool]

    def __init__(self, backend: "RunnerBackend", plugins: Plugins, rank: int) -> None:
        self._backend = backend
        self._plugins = plugins
        self._config = backend.config
        self._settings = backend.settings
        self._model_class = plugins.model(backend.config.spec.architecture, backend)
        self._runs_eagerly = may_run_eagerly(backend)
        self._device: Device[Any] = backend.create_device(rank)
        self._buckets: list[StepShape] = []  # empty until they are captured
        self._num_blocks = 0
        self._counters = ExecutorCounters()

    @property
    def device(self) -> Device[Any]:
        return self._device

    def choose_ops(
        self, collectives: Collectives[Any] | None, check_op: OpCheck | None
    ) -> OpTable[Any]:
        """Builds the model and looks up its ops, without reading any weights."""
        config, device = self._config, self._device
        self._graphs = graphs = GraphManager(self._backend, device, self._has_decode_steps)

        def why_skipped(op: OpClass, spec: Hashable, ops: Ops[Any]) -> str | None:
            return graphs.why_unusable(op) or (check_op(op, spec, ops) if check_op else None)

        self._ops = OpTable(
            device,
            self._backend.precision(),
            self._plugins.ops(self._backend),
            attention_name=config.attention_backend,
            capturer=graphs.capturer,
            collectives=collectives,
            check_op=why_skipped,
        )
        self._model = self._model_class(config.spec, self._ops, self._settings)
        self._caches = plan_caches(self._model, self._settings, self._has_decode_steps)
        self._build_head(self._model)
        check_flags_are_obeyed(self._backend, self._ops)
        return self._ops

    def load(self) -> None:
        config, device = self._config, self._device
        collectives = check = None
        if self._backend.placement.size > 1:
            check_tensor_parallel_size(config, self._model_class.traits(config.spec.config).splits)
            with collective_tracker:
                collectives = self._backend.create_collectives(device)
        if self._backend.self_checks():
            folder = cache_folder() / "self-check"
            check = SelfCheck(self._backend, self._plugins, device, folder, collectives)
        self._self_check = check
        self.choose_ops(collectives, check.check_op if check else None)
        self._report_op_choices()
        self._graphs.disable_for_host_reads(self._ops)
        if check and self._runs_eagerly:  # or else there is no choice but to keep the graphs
            capturer = self._graphs.capturer
            failure = check.cached_graph_failure(self._ops, capturer) if capturer else None
            self._graphs.disable_if(failure, self._ops)

        held_before = device.memory().held
        advice = "Try a smaller model or --dtype"
        if config.spec.quantization and not packed_formats(self._ops):
            advice += ". This device has no kernel for the model's format, and holds it as floats"
        with (
            memory.explain_oom(device, "loading weights", advice),
            self._graphs.loading_weights(self._model, self._ops),
        ):
            weights = open_weights(config, self._plugins)
            params = self._load_params(self._model, weights)
            weights.check_all_read()
        self._weight_bytes = device.memory().held - held_before
        report_dequantized(self._backend, self._ops.precision, weights, self._weight_bytes)
        self._launcher = Launcher(params, self._runs_eagerly)
        self._slots = SlotTable(self._settings, self._caches.layout)
        self._input_builder = InputBuilder(
            self._slots, self._model, self._caches, self._settings.block_size
        )

    def plan_memory(self) -> MemoryPlan:
        layout, (base_bytes, block_bytes) = self._caches.layout, self._caches.bytes_needed()
        uses = {"weights": self._weight_bytes} | (
            {"the pools' minimum": base_bytes} if base_bytes else {}
        )
        reading = self._device.memory()
        if not block_bytes:  # a causal model with no attention still has its tokens counted
            full = self._settings.limits.capacity * full_table_width(self._settings)
            return MemoryPlan(full if self._config.spec.keeps_kv else 0, 0, uses)
        blocks = memory.requested_blocks(
            self._config, self._settings, reading, base_bytes, block_bytes
        )
        is_fixed = self._graphs.has_fixed_shapes
        if blocks is None and self._device.shares_host_memory:
            blocks = memory.host_blocks(self._backend, reading, base_bytes, block_bytes, is_fixed)
        elif blocks is None:
            with memory.explain_oom(self._device, "trying the largest step", _SMALLER_STEPS):
                reserves = self._reserves()
            if is_fixed:
                gc.collect()  # only a first start has the self-check's arrays among its garbage
            reading, reserved = self._device.memory(), base_bytes + sum(reserves.values())
            blocks = memory.device_blocks(self._backend, reading, reserved, block_bytes, is_fixed)
            uses |= reserves | ({"overhead": reading.overhead} if reading.overhead else {})
        most = int(memory.max_num_blocks(self._settings) / max(p.ratio for p in layout.pools))
        return MemoryPlan(min(blocks, most), block_bytes, uses, layout)

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        self._settings = replace(self._settings, max_model_len=max_model_len)
        self._num_blocks = num_blocks
        if not self._runs_eagerly:
            self._graphs.check_coverage(self._settings)
        with memory.explain_oom(self._device, "allocating the KV pool", _SMALLER_CACHE):
            self._allocate_kv(num_blocks)

    def warm_up(self) -> None:
        plugin_tasks = self._plugins.warmup_tasks(self._backend)

        def capture() -> None:
            if not self._buckets:
                self._capture_graphs([task for task in plugin_tasks if task.order <= CAPTURE_ORDER])

        context = RunnerWarmup(
            self._device,
            self._settings,
            self._config,
            self,
            self._num_blocks,
            self._caches.layout,
            before_requests=None if self._runs_eagerly else capture,
        )
        tasks = [
            WarmupTask("capture graphs", lambda _: capture(), CAPTURE_ORDER),
            WarmupTask("check graphs", lambda _: self._check_graphs(context), CAPTURE_ORDER + 1),
            WarmupTask("first request", run_one_request, CAPTURE_ORDER + 1),
            *plugin_tasks,
        ]
        can_drop_graphs = self._backend.capabilities().eager_fallback
        run_tasks(tasks, context, _SMALLER_CACHE + ", or pass --enforce-eager" * can_drop_graphs)
        self._counters = ExecutorCounters()

    def submit(self, plan: StepPlan) -> PendingStep:
        self._slots.update(plan)
        pending = self._execute(plan, InputBatch.of(plan))
        self._slots.free_prompts(plan.last_chunks)
        return pending

    def close(self) -> None:
        if fault := self._device.fault():  # first, since freeing may then kill the process
            logger.error("the device has faulted, and runs nothing more in this process: %s", fault)
        # Deleting the attributes frees the arrays and graphs, however far start-up got.
        for name in set(vars(self)) - {"_device", "_counters"}:
            delattr(self, name)
        self._device.close()

    def describe(self) -> dict[str, str]:
        packed, kv_type = packed_formats(self._ops), self._backend.settings.kv_cache_type
        precision = self._ops.precision.describe(is_packed=bool(packed), kv_cache_type=kv_type)
        return {
            **self._plugins.describe_model(self._config.spec.architecture, self._backend),
            "device": f"{self._backend.name} ({self._device.describe()})",
            "precision": precision,
            **({"quantised": "; ".join(packed)} if packed else {}),
            "ops": self._ops.describe(),
            **self._caches.describe(self._num_blocks),
            **self._graphs.describe(self._buckets),
            **({"self-check": self._self_check.describe()} if self._self_check else {}),
        }

    def counters(self) -> ExecutorCounters:
        return replace(self._counters)

    @abstractmethod
    def _build_head(self, model: Model[Any]) -> None:
        """Looks up the ops that turn the model's hidden states into the runner's results."""

    @abstractmethod
    def _load_params(self, model: Model[Any], weights: Weights) -> Tree: ...

    @abstractmethod
    def _execute(self, plan: StepPlan, batch: InputBatch) -> PendingStep:
        """Launches a step. The slot table already holds the plan's new requests and blocks."""

    @abstractmethod
    def _dummy_run(self, shape: StepShape) -> None:
        """Runs every function that a step of this shape may need, on nothing but padding."""

    @abstractmethod
    def _graph_keys(self, buckets: Sequence[StepShape]) -> list[GraphKey]:
        """Lists every graph that these buckets need."""

    def _count_step(self, step: StepShape, bucket: StepShape | None) -> None:
        if bucket is None and not self._runs_eagerly:
            raise self._graphs.no_bucket_error(step)
        self._counters.graph_replays += bucket is not None
        self._counters.graph_misses += bucket is None

    def _report_op_choices(self) -> None:
        activations, config = self._ops.precision.activations, self._config
        if config.dtype == "auto" and config.spec.dtype == "float32" != activations:
            is_claimed = "float32" in self._backend.capabilities().dtypes
            advice = "; --dtype float32 keeps its precision" * is_claimed
            logger.warning("the checkpoint is float32, and runs in %s%s", activations, advice)
        for fallback in self._ops.fallbacks:
            logger.warning("%s", fallback)

    def _allocate_kv(self, num_blocks: int) -> None:
        self._launcher.kv = self._caches.allocate(num_blocks)

    def _reserves(self) -> dict[str, int]:
        """Returns the bytes that the KV cache must leave free for activations and for graphs."""
        spec, settings, capturer = self._config.spec, self._settings, self._graphs.capturer
        buckets = self._graphs.buckets(settings)
        if self._runs_eagerly:
            self._allocate_kv(1)
            peaks = measure_activations(spec, settings, buckets, self._device, self._dummy_run)
        else:
            peaks = estimate_activations(spec, settings, self._model.hidden_size, self._ops.built)
        reserves = {"activations": peaks.step}
        if capturer and buckets:
            reserves["graphs"] = capturer.estimate(self._graph_keys(buckets), peaks.bucket)
        self._launcher.kv = ()
        return reserves

    def _run_each_function(self, buckets: Sequence[StepShape]) -> None:
        """Runs each function that needs a graph, on padding, so that the launcher captures it."""
        for bucket in reversed(buckets):  # largest first, so that the rest reuse its memory
            self._dummy_run(bucket)

    def _capture_graphs(self, earlier_tasks: Sequence[WarmupTask]) -> None:
        settings, parts = self._settings, [self._model, *(task.run for task in earlier_tasks)]
        buckets = self._graphs.buckets(settings)
        pool_sizes = self._caches.layout.pool_sizes(self._num_blocks)
        with self._graphs.capturing(self._ops, parts, settings, pool_sizes) as capture:
            self._launcher.capture = capture
            self._run_each_function(buckets)
            self._launcher.capture = None
        self._buckets = buckets
        if not buckets and self._device.count_compilations() is not None:
            # Compiles the kernels for prompt logprobs, which no warmup request asks for.
            self._dummy_run(StepShape(1, 1, 1, decode_only=False))

    def _check_graphs(self, context: RunnerWarmup) -> None:
        def serve(replays: bool) -> list[HostArray]:
            self._launcher.replays = replays
            return serve_trial_requests(context)

        graphs, ops = self._graphs, self._ops
        if self._self_check and graphs.capturer and self._runs_eagerly:
            graphs.disable_if(self._self_check.check_graphs(ops, graphs.capturer, serve), ops)
            self._launcher.replays = graphs.capturer is not None
            if not self._launcher.replays:
                self._buckets = []
