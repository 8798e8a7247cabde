"""Serves the page, and the JSON that it asks for. No URL names a file."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from envfarm.errors import InputError
from envfarm.serving.access import listen
from envfarm.viewer import access, listing
from envfarm.viewer.curves import curves
from envfarm.viewer.document import document, to_json
from envfarm.viewer.overview import comparison, overview, state
from envfarm.viewer.row import row_json
from envfarm.viewer.run import Run
from envfarm.viewer.transcript import transcript

_POLL_SECONDS = 0.25
_MOST_CHARS = 200_000
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


async def serve(runs: list[Run], host: str, port: int, announce: Callable[[str], None]) -> None:
    """Until it is cancelled. A second run is the one to compare with."""
    app = _application(runs, access.password_for(host))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    with listen(host, port) as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            port = listener.getsockname()[1]
            announce(str(URL.build(scheme="http", host=host, port=port, path="/")))
            await _follow(runs)
        finally:
            await runner.cleanup()


async def _follow(runs: list[Run]) -> None:
    while True:
        is_behind = any(run.share_read < 1 for run in runs)
        await asyncio.sleep(0 if is_behind else _POLL_SECONDS)
        for run in runs:
            run.refresh()


def _application(runs: list[Run], password: bytes | None) -> web.Application:
    page = document()
    headers = _HEADERS | {"Content-Security-Policy": f"{page.policy}; frame-ancestors 'none'"}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        access.check(request, password)
        response = await handler(request)
        response.headers.update(headers)
        return response

    async def index(_: web.Request) -> web.Response:
        return web.Response(text=page.html, content_type="text/html")

    async def api(request: web.Request) -> web.Response:
        try:
            answer = _answer(runs, request.match_info["question"], request.query)
        except InputError as error:
            # A filter that is half typed is no failure of the request.
            answer = {"refused": str(error)}
        return web.json_response(answer, dumps=to_json)

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/", index), web.get("/api/{question}", api)])
    return app


def _answer(runs: list[Run], question: str, query: Mapping[str, str]) -> Any:
    run = runs[-1 if query.get("run") == "other" else 0]
    name = query.get("id", "")
    match question:
        case "state":
            return [state(each) for each in runs]
        case "overview":
            return run.derived(overview)
        case "metrics":
            return run.derived(curves)
        case "episodes":
            return listing.page(run, query)
        case "search":
            return listing.search(run, query)
        case "group":
            return [row_json(row) for row in run.derived(Run.groups).get(name, [])]
        case "episode":
            row = run.derived(Run.by_id).get(name)
            return row and {"row": row_json(row), **transcript(run, row, _MOST_CHARS)}
        case "comparison":
            return comparison(*runs) if len(runs) == 2 else None
    raise web.HTTPNotFound
