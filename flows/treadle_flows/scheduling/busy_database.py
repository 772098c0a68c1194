"""Repeats, inside the server, requests that SQLite turned away because another was writing.

Prefect answers those with 503, and its clients then wait 2, 4, 8 and 16 seconds. With a few runs at
once that holds each of them up for longer than its stages take.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAUSES = (0.02, 0.05, 0.1, 0.1, 0.2, 0.2, 0.5, 0.5, 1, 1)


def retrying(app: ASGIApp) -> ASGIApp:
    """The same application, with a busy database hidden from clients where it can be."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        received: list[Message] = []
        for pause in _PAUSES:
            if await _try(app, scope, _replaying(received, receive), send):
                return None
            await asyncio.sleep(pause)
        return await app(scope, _replaying(received, receive), send)

    return serve


async def _try(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Whether the request was answered. A 503 is not passed on."""
    is_busy = False

    async def unless_busy(message: Message) -> None:
        nonlocal is_busy
        is_busy = is_busy or message.get("status") == 503
        if not is_busy:
            await send(message)

    try:
        await app(dict(scope), receive, unless_busy)
    except Exception:
        if not is_busy:  # The database's error is raised again after the 503 has been sent.
            raise
    return not is_busy


def _replaying(received: list[Message], receive: Receive) -> Receive:
    earlier = list(received)

    async def replay() -> Message:
        if earlier:
            return earlier.pop(0)
        received.append(await receive())
        return received[-1]

    return replay
