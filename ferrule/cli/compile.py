"""The `ferrule compile` command."""

from contextlib import closing

from ferrule.cli.serve_parser import ServeParser
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.settings import make_options

_NODE_EXIT_SECONDS = 0  # a node that is told to stop has no requests to wait for


def compile_graphs(argv: list[str]) -> None:
    """Compile a model's graphs into the cache on disk, for `ferrule serve` with the same flags."""
    values = ServeParser(compile_graphs.__doc__, "compile").parse_options(argv)
    from ferrule.core.plugins import Plugins
    from ferrule.distributed.placement import with_torchrun_settings

    options = with_torchrun_settings(make_options(EngineOptions, values))
    plugins = Plugins.discover()
    if options.enforce_eager:
        raise ConfigError("--enforce-eager captures no graphs, so there is nothing to compile")
    backend_class = plugins.choose_backend(options.device)  # before transformers is imported
    from ferrule.backends.runner.graph_cache import CACHE_TOPIC, FAILURE_TOPIC
    from ferrule.distributed.launch import launch_engine
    from ferrule.frontend.checkpoint.resolve import resolve_config

    # Ask before the weights are downloaded.
    unloaded = resolve_config(options.model_copy(update={"load_format": "dummy"}), plugins)
    if not backend_class(unloaded).capabilities().caches_graphs:
        raise ConfigError(
            f"device {backend_class.name!r} keeps no graphs on disk, so there is nothing to compile"
        )
    config = unloaded if options.load_format == "dummy" else resolve_config(options, plugins)
    if options.node_rank:
        from ferrule.distributed.tensor_parallel.headless import run_headless

        run_headless(config, plugins, _NODE_EXIT_SECONDS)
        return
    for replica in range(options.data_parallel_size):  # each has devices of its own
        with closing(launch_engine(config, plugins, replica=replica)) as engine:
            report, stats = engine.executor.describe(), engine.stats()
        if FAILURE_TOPIC in report:
            raise ConfigError(report[FAILURE_TOPIC])
        if report.get("graphs") == "none":
            raise ConfigError("no graph was captured; the log above says why")
        prefix = f"replica {replica}: " * (options.data_parallel_size > 1)
        context = f"a context of {engine.settings.max_model_len} tokens"
        print(f"{prefix}graphs for {stats.num_blocks} KV blocks and {context}: ", end="")
        print(report.get(CACHE_TOPIC, "compiled"), flush=True)
