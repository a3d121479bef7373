"""A node's fingerprint: what all nodes must agree on, as JSON that any version can compare."""

import json
import os
from hashlib import sha256
from importlib.metadata import version

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.plugin_set import plugin_versions

# These may differ between nodes. What `model` and `revision` resolve to is compared instead.
_LOCAL_OPTIONS = {
    "model",
    "revision",
    "download_dir",
    "node_rank",
    "master_addr",
    "master_port",
    "backend_options",
}
_LOCAL_CONFIG_KEYS = {"_name_or_path", "transformers_version"}
_SAMPLES, _SAMPLE_BYTES = 256, 2**14

Fingerprint = dict[str, str]


def fingerprint(config: EngineConfig, plugins: Plugins) -> Fingerprint:
    no_paths = {"weight_files": True, "pooling": {"layers": {"__all__": {"weight_files"}}}}
    spec = config.spec.model_dump(exclude=no_paths)  # type: ignore[arg-type]
    del spec["eos_token_ids"]  # only node 0 ends sequences, and reads the flags that add to them
    spec["config"] = {k: v for k, v in spec["config"].items() if k not in _LOCAL_CONFIG_KEYS}
    return {
        "the version of Ferrule": version("ferrule"),
        "the version of torch": version("torch"),
        "the set of plugins": ", ".join(plugin_versions(plugins)),
        "the model's config": sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:12],
        "the digest of the model's weights": _weights_digest(config.spec.weight_files),
    } | {
        "--" + name.replace("_", "-"): str(getattr(config, name))
        for name in EngineOptions.model_fields
        if name not in _LOCAL_OPTIONS
    }


def find_mismatch(first: Fingerprint, other: Fingerprint, node: int) -> str | None:
    """Returns why a node's fingerprint is refused by node 0, or None if the two match."""
    for topic in first | other:
        if first.get(topic) != other.get(topic):
            return (
                f"node {node} is refused: {topic} is {other.get(topic)} there, "
                f"and {first.get(topic)} on node 0"
            )
    return None


def _weights_digest(files: tuple[str, ...]) -> str:
    """Hashes 4 MiB from all over each file: enough to tell a fine-tune, and quick to read."""
    digest = sha256()
    for path in files:
        size = os.path.getsize(path)
        digest.update(str(size).encode())
        with open(path, "rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
