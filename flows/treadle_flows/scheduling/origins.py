"""Turns away whatever a browser sends on behalf of another site, with or without a login.

Prefect's CORS settings only hide answers from the page, and do not apply to WebSockets.
"""

import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# Any port, for the sake of tunnels. Another name may be a site's that now resolves to this machine.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1])(:\d+)?")


def same_origin_only(app: ASGIApp) -> ASGIApp:
    """The same application, for programs and for its own pages."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not _is_foreign(Headers(scope=scope)):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse("Other origins are not allowed.", 403)(scope, receive, send)

    return serve


def _is_foreign(headers: Headers) -> bool:
    origin, host = headers.get("origin"), headers.get("host", "")
    return origin is not None and not (origin == f"http://{host}" and _LOCAL_HOST.fullmatch(host))
