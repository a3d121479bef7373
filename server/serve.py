"""`ferrule serve`: takes the port, starts the engine process, and runs the HTTP server."""

import asyncio
import ipaddress
import logging
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.gc_control import freeze_gc_heap, gc_paused_for_start_up
from ferrule.core.plugins import Plugins
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.placement import with_torchrun_settings
from ferrule.frontend.engine_manager import EngineManager
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.acceptor import Acceptor
from ferrule.server.connection import MAX_HEAD_BYTES
from ferrule.server.options import HttpOptions

if TYPE_CHECKING:
    from ferrule.frontend.dispatcher import Dispatcher

logger = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 2
_SECONDS_TO_STOP_NODES = 3
# Longer than clients keep an idle connection (httpx: 5 s), or they would reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048
# The loop gives up the GIL at each read and write, and a busy thread keeps it for this long. At
# Python's 5 ms, a step of a hundred streams would take half a second.
_SWITCH_SECONDS = 0.0005


def serve(
    options: EngineOptions, text: TextOptions, queue: QueueOptions, http: HttpOptions
) -> None:
    """Serves until SIGINT or SIGTERM. A failed start or a dead engine raises `FerruleError`."""
    options = with_torchrun_settings(options)
    if options.node_rank:
        _serve_headless(
            options, http.shutdown_timeout + _SECONDS_TO_SEND_ERRORS + _SECONDS_TO_STOP_NODES
        )
        return
    _check_certificate(http)
    with (
        _listen(http) as listener,
        closing(EngineManager(options)) as engines,
        ExitStack() as stack,
    ):
        with gc_paused_for_start_up():
            engine_config = engines.load(text)

            # These imports take seconds. Placed here, they run while the child loads.
            from ferrule.frontend.frontend import start_frontend
            from ferrule.server.app import create_app

            names = http.served_model_name or (options.model,)
            frontend = start_frontend(engines, engine_config, text, queue)
            stack.callback(frontend.close)
        config = uvicorn.Config(
            create_app(frontend, http, names, is_loopback=_is_loopback(listener)),
            http="h11",
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=not http.disable_uvicorn_access_log
            and http.uvicorn_log_level in ("info", "debug", "trace"),
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        freeze_gc_heap()  # a full collection over transformers and torch would stall every stream
        sys.setswitchinterval(_SWITCH_SECONDS)
        _log_address(listener, http, names[0])
        asyncio.run(_Server(config, frontend.dispatcher, http).run_on(listener))


def _serve_headless(options: EngineOptions, drain_seconds: float) -> None:
    from ferrule.distributed.tensor_parallel.headless import run_headless
    from ferrule.frontend.checkpoint.resolve import resolve_config

    plugins = Plugins.discover()
    plugins.choose_backend(options.device)  # a mistyped device should cost no download
    run_headless(resolve_config(options, plugins), plugins, drain_seconds)


class _Server(uvicorn.Server):
    """A uvicorn server that stops when the engines die, and answers every open request first."""

    def __init__(self, config: uvicorn.Config, dispatcher: "Dispatcher", http: HttpOptions) -> None:
        super().__init__(config)
        self._dispatcher = dispatcher
        self._http = http

    async def run_on(self, listener: socket.socket) -> None:
        self._acceptor = Acceptor(listener, self, self._http.client_timeout)
        dispatching = asyncio.create_task(self._dispatcher.run())
        dispatching.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await self.serve(sockets=[])  # uvicorn itself accepts nothing
        if dispatching.done():
            raise dispatching.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._acceptor.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        drain = 0 if self._dispatcher.error else self._http.shutdown_timeout
        too_late = EngineError("the server shut down before the request was complete")
        asyncio.get_running_loop().call_later(drain, self._dispatcher.close, too_late)
        self.config.timeout_graceful_shutdown = int(drain) + _SECONDS_TO_SEND_ERRORS
        if self.config.is_ssl:
            for connection in self.server_state.connections:
                with suppress(AttributeError):  # asyncio raises it for a transport closed twice
                    transport = connection.transport
                    _stop_reading_once_closed(transport, transport.get_extra_info("socket"))
        await super().shutdown(sockets)


def _stop_reading_once_closed(transport: asyncio.Transport, raw: socket.socket | None) -> None:
    """Spares a TLS connection the 30 s wait for an idle client to acknowledge its close."""
    if not transport.is_closing():
        asyncio.get_running_loop().call_later(0.1, _stop_reading_once_closed, transport, raw)
    elif raw is not None:
        with suppress(OSError):
            raw.shutdown(socket.SHUT_RD)  # unlike an abort, this still sends what is buffered


def _check_certificate(http: HttpOptions) -> None:
    """Refuses a bad certificate now, which uvicorn would do only after the model has loaded."""
    if http.ssl_certfile is not None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(http.ssl_certfile, http.ssl_keyfile, password="")
        except OSError as error:
            raise ConfigError(
                f"--ssl-certfile, --ssl-keyfile: they are not a PEM certificate and its "
                f"unencrypted key ({error.strerror})"
            ) from None


@contextmanager
def _listen(http: HttpOptions) -> Iterator[socket.socket]:
    """Claims the HTTP port by listening on it. Clients that come while the model loads wait."""
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                http.host or None, http.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            # asyncio turns Nagle's delay off only on sockets that name their protocol.
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                # Connections inherit it: Linux drops a peer that takes no data for this long.
                milliseconds = max(1, int(1000 * http.client_timeout))
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            listener.bind(address)
            listener.listen(_BACKLOG)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(
                f"cannot listen on {http.host!r}, port {http.port}: {reason}. "
                "Choose another --port or --host"
            ) from None
        yield listener


def _log_address(listener: socket.socket, http: HttpOptions, model_name: str) -> None:
    host, port, *_ = listener.getsockname()
    if not http.api_key and not _is_loopback(listener):
        logger.warning("anyone who can reach port %d may use this server: set --api-key", port)
    scheme = "https" if http.ssl_certfile else "http"
    host = f"[{host}]" if ":" in host else host
    logger.info("serving %s at %s://%s:%d", model_name, scheme, host, port)


def _is_loopback(listener: socket.socket) -> bool:
    address = ipaddress.ip_address(listener.getsockname()[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
