"""The backend under test, from which checks get their configs and harnesses."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from math import lcm
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NoReturn, TypeVar

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.check import (
    Check,
    Mismatch,
    NotApplicable,
    NotClaimed,
    NotRun,
    Refused,
    case,
    pluralize,
    require,
)
from ferrule.conformance.compare import FLOAT_TYPES, op_tolerance
from ferrule.conformance.diagnosis.logprobs import read_traffic
from ferrule.conformance.diagnosis.sweeps import investigate
from ferrule.conformance.families import BASE_FAMILY, FAMILIES, write_checkpoint
from ferrule.conformance.harness.attention import page_size
from ferrule.conformance.harness.engine import EngineHarness
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.traffic import TrafficGenerator
from ferrule.conformance.harness.watched_ops import WatchedOpHarness
from ferrule.conformance.op_usage import OpUsage, TrackedPlugins
from ferrule.conformance.profile import Profile
from ferrule.core.block_sizes import nearest_block_size
from ferrule.core.config import EngineConfig, EngineOptions, FloatType, ModelSpec
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.device import Precision
from ferrule.core.contract.ops import Op
from ferrule.core.errors import ConfigError, InterfaceError
from ferrule.core.plugins import Plugins

Case = TypeVar("Case")
T = TypeVar("T")
DTypeFlag = Literal["auto", FloatType]


class BackendUnderTest:
    """The argument of every check: builds configs and harnesses for one backend.

    At most one device is open at a time, because some runtimes allow no more.
    """

    def __init__(
        self,
        device: str,
        plugins: Plugins,
        profile: Profile,
        *,
        backend_options: dict[str, Any],
        attention_backend: str | None,
        model: str | None,
        dtype: str | None = None,
    ) -> None:
        self.backend_class = plugins.choose_backend(device)
        self.device = self.backend_class.name
        self.usage = OpUsage()
        self.plugins = TrackedPlugins(plugins, self.usage)
        self.profile = profile
        self.backend_options = backend_options
        self.attention_backend = attention_backend
        self.dtype = dtype
        self._folder = TemporaryDirectory(prefix="ferrule-conformance-")
        self.folder = Path(self._folder.name)
        self._specs: dict[str, ModelSpec] = {}
        self._cache: dict[Callable[..., Any], Any] = {}
        self._engine: EngineHarness | None = None
        self._captured_calls: set[str] = set()
        self._traffic: TrafficGenerator | None = None
        self._passed: list[tuple[str, str]] = []
        """The dtype and the description of each case that the running sweep has passed."""
        self._failed_starts: list[tuple[EngineConfig, Exception]] = []
        self._forced_options: dict[str, Any] = {}
        self.attention_class: type[Attention[Any]] | None = None
        self.real_config: EngineConfig | None = None
        self.incomplete: InterfaceError | None = None
        """The error, if a class of the backend lacks a method. No check can then pass."""
        try:
            self.backend = self.backend_class(self.unsized_config(BASE_FAMILY))
            # Stricter than the engine, which also takes "auto" and aliases such as "half".
            if dtype is not None and dtype not in (claimed := self.backend.capabilities().dtypes):
                raise ConfigError(
                    f"--dtype {dtype}: device {self.device!r} supports {', '.join(claimed)}"
                )
            self.attention_class = self._check_options()
            self._fit_block_size()
            self.real_config = None if model is None else self._resolve(model)
        except InterfaceError as error:
            self.incomplete = error
        except BaseException:
            self._folder.cleanup()
            raise
        self.capabilities = self.backend.capabilities()

    @cached_property
    def dtypes(self) -> list[FloatType]:
        """The claimed dtypes. The first is `--dtype`, or else the most precise."""
        claimed = [dtype for dtype in FLOAT_TYPES if dtype in self.capabilities.dtypes]
        return sorted(claimed, key=lambda dtype: dtype != self.dtype)

    @cached_property
    def default_dtype(self) -> DTypeFlag:
        """The `--dtype` with the precision that a bfloat16 checkpoint is served in by default.

        It is "auto" if no claimed dtype has that precision, or the backend does not tell.
        """
        if not isinstance(self.backend, RunnerBackend):
            return self.dtypes[0] if len(self.dtypes) == 1 else "auto"
        served = self.backend.precision()
        return next((each for each in self.dtypes if self.precision(each) == served), "auto")

    @cached_property
    def main_dtype(self) -> DTypeFlag:
        """The dtype of the checks that use only one."""
        if self.dtype is not None or self.profile.is_full:
            return self.dtypes[0]
        return self.default_dtype

    @cached_property
    def swept_dtypes(self) -> list[DTypeFlag]:
        """The dtypes in which each op is tried. The most precise shows small faults best."""
        if self.profile.is_full:
            return list(dict.fromkeys([*self.dtypes, self.default_dtype]))
        return list(dict.fromkeys([self.dtypes[0], self.main_dtype]))

    def precision(self, dtype: DTypeFlag) -> Precision | None:
        """Returns what `dtype` means to the backend, or None if it brings its own executor."""
        backend = self.backend_class(self.unsized_config(BASE_FAMILY, dtype=dtype))
        return backend.precision() if isinstance(backend, RunnerBackend) else None

    @cached_property
    def block_size(self) -> int:
        return self.backend.settings.block_size

    @cached_property
    def page_size(self) -> int:
        return page_size(self.block_size)

    @cached_property
    def prefix_unit(self) -> int:
        """The shortest length of 16 tokens or more that a prefix cache hit can cover exactly."""
        shortest = lcm(self.page_size, self.backend.step_limits().chunk_alignment)
        return shortest * -(-16 // shortest)

    @cached_property
    def has_own_memory(self) -> bool:
        """Whether the device has its own memory, which the runner measures to size the pool."""
        if not isinstance(self.backend, RunnerBackend):
            return False
        with self.op_harness(self.config()) as harness:
            return not harness.device.shares_host_memory

    def use_block_size(self, size: int) -> None:
        self._forced_options = {"block_size": size}
        self.backend = self.backend_class(self.unsized_config(BASE_FAMILY))
        for derived in ("block_size", "page_size", "prefix_unit"):
            vars(self).pop(derived, None)

    def cached(self, compute: Callable[["BackendUnderTest"], T]) -> T:
        """Returns `compute(self)`, computed once for all the checks that ask for it."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        result: T = self._cache[compute]
        return result

    def sizes(self) -> dict[str, int]:
        """Returns test sizes: a token budget that cuts prompts mid-block, and a roomy pool."""
        limits, profile, unit = self.backend.step_limits(), self.profile, self.prefix_unit
        pool = (profile.context_units + 3 * profile.max_sequences) * unit
        return {
            "max_model_len": profile.context_units * unit,
            "num_kv_blocks": pool // self.block_size,
            "max_num_seqs": min(profile.max_sequences, limits.max_sequences),
            "max_num_batched_tokens": min(unit * 3 // 2 + 7, limits.max_tokens),
        }

    def options(self) -> dict[str, Any]:
        """Returns the engine options that every config of the run has."""
        return {
            "device": self.device,
            "backend_options": self.backend_options,
            "attention_backend": self.attention_backend,
        } | self._forced_options

    def config(self, family: str = BASE_FAMILY, **options: Any) -> EngineConfig:
        """Returns a family's config with the test sizes and the main dtype."""
        default = {
            "dtype": self.main_dtype,
            "async_scheduling": self.capabilities.overlap,
            "seed": 0,
        }
        return self.unsized_config(family, **default | self.sizes() | options)

    def unsized_config(self, family: str, **options: Any) -> EngineConfig:
        """Returns a family's config with the backend's defaults for all but `options`.

        The checkpoint says that it is in bfloat16, as most are, which decides what "auto" means.
        """
        if family not in self._specs:
            coarse = family != BASE_FAMILY and self.main_dtype != "float32"
            spec = write_checkpoint(self.folder, family, all_experts=coarse)
            self._specs[family] = spec.model_copy(update={"dtype": "bfloat16"})
        return EngineConfig(model=family, spec=self._specs[family], **self.options() | options)

    def main_config(self) -> EngineConfig:
        """Returns the config that most checks share. An accelerator sizes its own pool."""
        return self.config(num_kv_blocks=None) if self.has_own_memory else self.config()

    def secondary_config(self, family: str = BASE_FAMILY, **options: Any) -> EngineConfig:
        """Returns a config for a rarely used engine, cut down in the small profile."""
        quick: dict[str, Any] = {"enforce_eager": True}
        if not self.capabilities.eager_fallback:
            quick = {} if FAMILIES[family].pooling else {"max_num_seqs": 1}
        return self.config(family, **self.profile.pick(quick, {}) | options)

    def runner_backend(self, config: EngineConfig) -> RunnerBackend:
        backend: Backend = self.backend_class(config)
        if not isinstance(backend, RunnerBackend):
            raise NotApplicable("the backend brings its own executor")
        return backend

    def run(self, check: Check) -> str:
        """Runs a check, and credits it with the ops that it called if it passes."""
        if self.incomplete is not None:
            raise self.incomplete
        self._traffic = None
        with self.usage.checking(check.name):
            try:
                detail = check.run(self)
            except Mismatch as mismatch:
                if self._traffic is not None and not (mismatch.cause or mismatch.evidence):
                    mismatch.finding = read_traffic(self._traffic)
                raise
            self._credit_traffic()
        return detail

    @contextmanager
    def op_harness(self, config: EngineConfig) -> Iterator[OpHarness]:
        """Stops any running engine, and opens the device for calling single ops."""
        backend = self.runner_backend(config)
        self.stop_engine()
        harness = WatchedOpHarness(backend, self.plugins, self.usage)
        try:
            meaning = f" ({harness.precision.describe()})" * (config.dtype == "auto")
            with case(f"dtype {config.dtype}{meaning}"), self.usage.case():
                yield harness
        finally:
            harness.device.close()

    def swept_options(self, dtypes: Sequence[DTypeFlag] | None = None) -> list[dict[str, Any]]:
        return [{"dtype": dtype} for dtype in dtypes or self.swept_dtypes]

    def sweep(
        self,
        kind: type[Op[Any, Any]],
        cases: Sequence[Case] | Callable[[OpHarness], Sequence[Case]],
        attempt: Callable[[OpHarness, Case], None],
        dtypes: Sequence[DTypeFlag] | None = None,
        **options: Any,
    ) -> str:
        """Tries each case in each of `dtypes`, by default `swept_dtypes`, with engine `options`.

        If the cases depend on the precision, pass a function of the harness that lists them.
        Returns the report's detail, which says how many cases each implementation of `kind` ran.
        """
        if not cases:
            raise NotRun("only in the full profile")
        served: Counter[str] = Counter()
        refusals = []
        self._passed = []  # another sweep's cases had other options
        for precision in self.swept_options(dtypes):
            with self.op_harness(self.config(**precision | options)) as harness:
                harness.tolerance = op_tolerance(harness.precision, kind.kind)
                listed = cases(harness) if callable(cases) else cases
                attempts = [(str(each), partial(attempt, harness, each)) for each in listed]
                for index in range(len(attempts)):
                    try:
                        served[self._try_first(kind.kind, harness, attempts[index:])] += 1
                    except Refused as refusal:
                        refusals.append(str(refusal))
        if not served:
            raise NotClaimed(refusals[0] if refusals else f"no {kind.kind} op declares it")
        (first, count), *others = served.items()
        parts = [f"{pluralize(count, 'case')} on {first}", *(f"{n} on {op}" for op, n in others)]
        return ", ".join(parts + [f"{len(refusals)} refused"] * bool(refusals))

    def engine(self, config: EngineConfig | None = None) -> EngineHarness:
        """Returns an engine for `config`, reusing the running one. No failed start is retried."""
        config = config or self.main_config()
        if self._engine is not None and self._engine.config == config:
            return self._engine
        for tried, outcome in self._failed_starts:
            if tried == config:
                raise type(outcome)(*outcome.args)
        self.stop_engine()
        try:
            with self.usage.watch() as start_up:
                self._engine = EngineHarness(self.backend_class, config, self.plugins)
        except Exception as error:
            if isinstance(error, Refused) and config.spec != self._specs[BASE_FAMILY]:
                self._failed_starts.append((config, NotClaimed(str(error))))
                raise
            if isinstance(error, NotRun):
                raise
            self._failed_starts.append(
                (config, NotRun("an earlier check could not start the engine"))
            )
            cause = "every backend must have the ops of a small Llama, in each claimed dtype"
            require(not isinstance(error, Refused), "the model to load", error, cause)
            raise
        self._captured_calls = start_up.called if self._engine.recorder.captured else set()
        return self._engine

    def traffic(
        self, config: EngineConfig | None = None, pool_tokens: int | None = None, **options: bool
    ) -> TrafficGenerator:
        """Returns a traffic generator for the engine of `config`.

        A measured pool may have millions of blocks, so by default only a part of it is used.
        """
        default = self.sizes()["num_kv_blocks"] * self.block_size
        traffic = TrafficGenerator(self.engine(config), pool_tokens or default, **options)
        self._credit_traffic()
        self._traffic = traffic
        return traffic

    def is_worth_trying(self, kind: type[Op[Any, Any]]) -> bool:
        """Whether to try a rare case. The small profile compiles no portable op for one."""
        is_own = any(op.kind == kind.kind for op in self.usage.ops.values())
        return is_own or self.profile.is_full or self.capabilities.eager_fallback

    def require_overlap(self) -> None:
        if not self.capabilities.overlap:
            self.require_refusal("overlap", async_scheduling=True)

    def require_refusal(self, feature: str, **options: Any) -> NoReturn:
        """Ends the check as not claimed if start-up refuses `options`, and fails it otherwise."""
        try:
            accepted = self.backend_class(self.config(**options)).settings
        except ConfigError as refusal:
            raise NotClaimed(str(refusal)) from None
        cause = "`settings` is overridden, and no longer holds the config to the capabilities"
        raise Mismatch(f"{feature}, which is not claimed, to be refused", str(accepted), cause)

    def stop_engine(self) -> None:
        self._credit_traffic()
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def close(self) -> None:
        self.stop_engine()
        self._folder.cleanup()

    def _try_first(
        self, kind: str, harness: OpHarness, attempts: Sequence[tuple[str, Callable[[], None]]]
    ) -> str:
        """Runs the first case and names the ops that served it. The rest may explain a failure."""
        description, attempt = attempts[0]
        try:
            with case(description), self.usage.case(kind) as seen:
                attempt()
        except Mismatch as mismatch:
            asked = [op for op in seen.requested if op.kind == kind]
            investigate(mismatch, asked, harness.backend, self._passed, attempts[:3])
            raise
        self._passed.append((harness.backend.config.dtype, description))
        return self.usage.describe(seen, kind)

    def _credit_traffic(self) -> None:
        """Counts the engine's calls as judged, if its latest requests were compared."""
        traffic, self._traffic = self._traffic, None
        if traffic is not None and traffic.largest_error > 0:
            self.usage.credit_model(self.usage.seen.called | self._captured_calls)

    def _fit_block_size(self) -> None:
        """Takes another block size, as a user would, if `--attention-backend` lacks the default."""
        attention, default = self.attention_class, self.backend.settings.block_size
        if attention is not None and default not in attention.block_sizes:
            claimed = self.backend.capabilities().block_sizes
            if legal := [size for size in attention.block_sizes if size in claimed]:
                self.use_block_size(nearest_block_size(default, legal))

    def _check_options(self) -> type[Attention[Any]] | None:
        """Raises for a bad option, before any check runs. Returns the named attention class."""
        with closing(self.backend.create_executor(self.plugins, rank=0)):  # must precede the hooks
            ops = [op for op, _ in self.plugins.find_own(self.backend, "--dtype auto")]
        if self.attention_backend is None:
            return None
        offered = {op.name: op for op in ops if issubclass(op, Attention)}
        if self.attention_backend not in offered:
            raise ConfigError(
                f"--attention-backend {self.attention_backend!r} is unknown; "
                f"this device has {', '.join(offered) or 'none'}"
            )
        return offered[self.attention_backend]

    def _resolve(self, model: str) -> EngineConfig:
        from ferrule.frontend.checkpoint.resolve import resolve_config  # imports transformers

        return resolve_config(EngineOptions(model=model, **self.options()), self.plugins)
