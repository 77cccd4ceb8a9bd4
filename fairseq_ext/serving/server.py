"""Running the service until a signal ends it."""

import logging
import signal
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn

from fairseq_ext.decoding.lines import LineTranslator
from fairseq_ext.serving.app import Service, application
from fairseq_ext.serving.batcher import Batcher
from fairseq_ext.utils.errors import UserError

logger = logging.getLogger(__name__)
GRACE_SECONDS = 60  # after a signal, for a client that is still sending or reading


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
) -> None:
    """On SIGTERM or Ctrl-C it stops listening, answers the requests that it has, and returns."""
    batchers = {}
    for translator in translators:
        if (pair := (translator.source.language, translator.target.language)) in batchers:
            raise UserError(f"two of the models translate {'-'.join(pair)}; serve one for each direction")
        translator.translate(
            ["Ready."], **options
        )  # refuses wrong options, and loads what a first line would
        batchers[pair] = Batcher(translator, options, max_queue)
    app = application(Service(batchers, api_key, max_characters))
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS
        )
    )
    for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises the signal again when it has finished
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    logger.info(
        "serving %s at http://%s:%d",
        ", ".join(map("-".join, batchers)),
        f"[{host}]" if ":" in host else host,
        port,
    )
    server.run([listener])
    for batcher in batchers.values():
        batcher.close()
