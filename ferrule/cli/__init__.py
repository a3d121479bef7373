"""The `ferrule` command. Each subcommand imports what it needs after parsing, so --help is fast."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

from ferrule.cli.bench import bench
from ferrule.cli.compile import compile_graphs
from ferrule.cli.conformance import conformance
from ferrule.cli.flags import engine_options, engine_parser
from ferrule.cli.parser import Command, Parser, dispatch
from ferrule.cli.run_batch import run_batch
from ferrule.cli.serve import serve
from ferrule.core.errors import FerruleError
from ferrule.core.logs import configure_logging


def main() -> None:
    """Runs the command in `sys.argv` and exits, printing a `FerruleError` without a traceback."""
    configure_logging("uvicorn.access")
    try:
        sys.exit(run(sys.argv[1:]))
    except FerruleError as error:
        sys.exit(f"ferrule: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def run(argv: list[str]) -> int:
    """Runs a command and returns its exit status. Help and usage errors raise `SystemExit`."""
    parser = Parser("", "An LLM inference engine that is easy to port to new hardware.", "COMMAND")
    parser.add_argument("--version", action="version", version=f"ferrule {version('ferrule')}")
    return dispatch(parser, _COMMANDS, argv)


def chat(argv: list[str]) -> None:
    """Talk to a model in the terminal."""
    parser = engine_parser("chat", chat.__doc__)
    add = parser.add_argument
    add("--system-prompt", metavar="TEXT", help="The system message.")
    add("--temperature", metavar="FLOAT", type=float, default=0.7, help="Default: 0.7.")
    add("--max-tokens", metavar="INT", type=int, help="Most tokens in a reply.")
    add("--chat-template", metavar="FILE", help="A Jinja template in place of the model's.")
    options = engine_options(args := parser.parse(argv))
    from ferrule.cli.terminal_chat import run_chat
    from ferrule.core.sampling import SamplingParams

    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)
    run_chat(options, params, args.system_prompt, args.chat_template)


def tune(argv: list[str]) -> None:
    """Find the fastest kernel settings for this device and a model's shapes, and store them."""
    options = engine_options(engine_parser("tune", tune.__doc__).parse(argv))
    from ferrule.core.plugins import Plugins

    plugins = Plugins.discover()
    plugins.choose_backend(options.device)  # before transformers is imported
    from ferrule.backends.runner.tuning import tune as tune_kernels
    from ferrule.frontend.checkpoint.resolve import resolve_config

    config = resolve_config(options.model_copy(update={"load_format": "dummy"}), plugins)
    for line in tune_kernels(config, plugins):
        print(line, flush=True)


def devices(argv: list[str]) -> None:
    """List the backends, whether each can run here, and any plugin that is broken."""
    Parser("devices", devices.__doc__).parse(argv)
    from ferrule.cli.device_table import show_devices
    from ferrule.core.plugins import Plugins

    show_devices(Plugins.discover())


def new_backend(argv: list[str]) -> None:
    """Write the package of a working backend, on torch or on NumPy."""
    parser = Parser("new-backend", new_backend.__doc__, "NAME [DIR]")
    add = parser.add_argument
    add("name", metavar="NAME", help="What --device will call it.")
    add("folder", metavar="DIR", nargs="?", type=Path, help="A new folder. Default: ferrule-NAME.")
    add(
        "--runtime",
        metavar="{torch,numpy}",
        default="torch",
        help="Default: torch. For any other array library, start from numpy.",
    )
    args = parser.parse(argv)
    from ferrule.core.plugins import Plugins
    from ferrule.new_backend import next_steps, write_backend

    folder = write_backend(args.name, args.folder, Plugins.discover(), args.runtime)
    print(next_steps(args.name, folder))


_COMMANDS: dict[str, Command] = {
    "serve": serve,
    "chat": chat,
    "run-batch": run_batch,
    "compile": compile_graphs,
    "tune": tune,
    "devices": devices,
    "new-backend": new_backend,
    "conformance": conformance,
    "bench": bench,
}
