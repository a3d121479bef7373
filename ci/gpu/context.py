"""What each GPU step is given: its sizes, its models, and a way to report figures."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from ferrule.backends import sdk
from ferrule.backends.cuda.device import CudaDevice
from ferrule.core.config import EngineOptions
from ferrule.core.engine import Engine
from ferrule.core.startup import start_engine
from ferrule.frontend.checkpoint.resolve import resolve_config

_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 64,
    "vocab_size": 128,
    "max_position_embeddings": 32,
}
_TINY_IF_PRESENT = {
    **dict.fromkeys(["num_experts", "num_local_experts", "num_experts_per_tok", "n_group"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_intermediate_size", "mamba_d_state"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "global_head_dim"], 16),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 16),
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "topk_group": 1,
    "sliding_window": 4,
    "full_attention_interval": 2,
}
_MIXES_LAYERS = "layer_types", "full_attention_interval", "first_k_dense_replace", "sliding_window"
"""The keys of a config that has two kinds of layer."""


@dataclass(frozen=True)
class StepContext:
    """Gives a step real model shapes on the GPU or, in a dry run, tiny ones on the emulator."""

    dry_run: bool
    results: Path
    lock: int
    """A file descriptor with a shared lock, which the steps that run at the same time hold too."""
    _scratch: TemporaryDirectory[str] = field(default_factory=TemporaryDirectory)

    def pick(self, full: Any, dry: Any) -> Any:
        """Returns the value for a real run or for a dry run."""
        return dry if self.dry_run else full

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until every other step has ended or waits here too, and keeps them waiting."""
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        yield
        fcntl.flock(self.lock, fcntl.LOCK_SH)

    @property
    def device(self) -> str:
        return "cuda-emulated" if self.dry_run else "cuda"

    @property
    def repeats(self) -> int:
        return 1 if self.dry_run else 20

    @property
    def options(self) -> dict[str, Any]:
        small = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "gpu_memory_utilization": 0.03}
        return {"device": self.device} | (small if self.dry_run else {})

    def model_folder(self, shape: str, **changes: Any) -> Path:
        """Creates a model folder with the `config.json` of `shape`, plus `changes`."""
        config = json.loads(
            Path(__file__).with_name("shapes").joinpath(shape, "config.json").read_text()
        )
        config |= changes
        if self.dry_run:
            config |= _TINY | {key: n for key, n in _TINY_IF_PRESENT.items() if key in config}
            config["num_hidden_layers"] += any(key in config for key in _MIXES_LAYERS)
            config["num_key_value_heads"] += "kv_lora_rank" in config  # MLA has one for each head
        folder = Path(mkdtemp(dir=self._scratch.name))
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def config(self, folder: Path, **options: Any) -> sdk.EngineConfig:
        """Returns an engine config, with seeded random weights unless `options` say otherwise."""
        options = {"load_format": "dummy"} | self.options | options
        return resolve_config(EngineOptions(model=str(folder), **options))

    def engine(self, folder: Path, **options: Any) -> closing[Engine]:
        return closing(start_engine(self.config(folder, **options)))


def open_device(config: sdk.EngineConfig) -> tuple[CudaDevice, sdk.Precision]:
    backend = sdk.Plugins.discover().choose_backend(config.device)(config)
    return backend.create_device(0), backend.precision()


def report(figure: str, value: object, **target: float) -> None:
    """Prints one figure as JSON. `target` is `at_least` or `at_most`; missing it fails no step."""
    print(json.dumps({"figure": figure, "value": value, **target}), flush=True)
