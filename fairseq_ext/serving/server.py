"""Running the service until a signal ends it."""

import logging
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any

import uvicorn

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.serving.app import Service, application
from fairseq_ext.serving.batcher import Batcher, tokens_a_turn
from fairseq_ext.serving.requests import host_of, is_loopback
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
GRACE_SECONDS = 60  # After a signal, accepted requests have this long to finish.


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host} port {port}: {error}; change --host or --port") from None


def serve(
    translators: Sequence[LineTranslator],
    listener: socket.socket,
    options: dict[str, Any],
    *,
    api_key: str | None,
    max_characters: int,
    max_queue: int,
    host: str,
    hosts: Sequence[str],
    origins: Sequence[str],
) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer the accepted requests and return.

    Browsers let pages from `origins` call the server. On loopback, it answers to `host`, `hosts` and
    loopback names alone.
    """
    batchers = {}
    for translator in translators:
        if (pair := (translator.source.language, translator.target.language)) in batchers:
            raise UserError(f"two of the models translate {'-'.join(pair)}; serve one for each direction")
        pace = translator.engine.expect(sys.maxsize)
        # This refuses wrong options, and warms the model up. A model without subwords takes no raw text.
        translator.translate(["Ready."] if translator.source.subwords else [], **options)
        batchers[pair] = Batcher(translator, options, max_queue, tokens_a_turn(translator), pace.threads)
    address, port = listener.getsockname()[:2]
    known = {host.lower(), *map(host_of, hosts)} if is_loopback(address) else None
    app = application(Service(batchers, api_key, max_characters), known, origins)
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS
        )
    )
    for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises the signal again when it has finished.
        signal.signal(number, server.handle_exit)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    logger.info(
        "serving %s at http://%s:%d",
        ", ".join(map("-".join, batchers)),
        f"[{address}]" if ":" in address else address,
        port,
    )
    server.run([listener])
    for batcher in batchers.values():
        batcher.close()
