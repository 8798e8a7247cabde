"""Serves `/metrics` from the event loop, so that a scrape sees one moment of the run."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector
from yarl import URL

from envfarm.config.tracking import Tracking
from envfarm.policy.responder import Refusal
from envfarm.serving import access
from envfarm.serving.connections import UNHEARD

_log = logging.getLogger(__name__)

KEY = "ENVFARM_METRICS_KEY"

_PATH = "/metrics"
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def exporting(settings: Tracking, collectors: Iterable[Collector]) -> AsyncIterator[URL]:
    """Raises `InputError` if the port is taken, or if the host needs a key and there is none."""
    host, registry = settings.prometheus_host, CollectorRegistry()
    key = access.key_for(host, KEY, "tracking.prometheus_host")
    for collector in collectors:
        registry.register(collector)

    async def answer(request: web.BaseRequest) -> web.Response:
        try:
            access.check(key, request, KEY)
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=str(refusal))
        if request.path != _PATH:
            return web.Response(status=404, text=f"the metrics are at {_PATH}")
        return web.Response(body=generate_latest(registry), headers={"Content-Type": _TEXT_FORMAT})

    server = web.Server(answer, access_log=None, logger=UNHEARD, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=1)
    with access.listen(host, settings.prometheus_port or 0, "tracking.prometheus_port") as listener:
        url = URL.build(scheme="http", host=host, port=listener.getsockname()[1], path=_PATH)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            _log.info("metrics: %s", url)
            yield url
        finally:
            await runner.cleanup()
