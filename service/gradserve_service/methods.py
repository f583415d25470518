"""Which methods a path takes. HEAD works wherever GET does, as RFC 9110 asks."""

from collections.abc import Iterable, Sequence

from fastapi import APIRouter
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Methods:
    def __init__(self, routers: Iterable[APIRouter]) -> None:
        self._routes: Sequence[Route] = [
            route for router in routers for route in router.routes if isinstance(route, Route)
        ]

    def declared(self, path: str) -> set[str]:
        """A path that is spelt out, such as /v1/blobs/expire, is no value of another route's parameter."""
        matching = [route for route in self._routes if route.path_regex.match(path)]
        spelt_out = [route for route in matching if not route.param_convertors]
        return {method for route in spelt_out or matching for method in route.methods or ()}

    def allow_header(self, path: str) -> str:
        methods = self.declared(path)
        return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))


class _BodyUnwanted(Exception):
    """Stops a route that has more to stream."""


class HeadAsGet:
    """Runs the route of GET as far as its headers, so that a result is not read, nor an event stream followed."""

    def __init__(self, app: ASGIApp, methods: Methods) -> None:
        self._app, self._methods = app, methods

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = self._methods.declared(scope["path"]) if scope.get("method") == "HEAD" else set()
        if "GET" not in declared or "HEAD" in declared:
            await self._app(scope, receive, send)
            return

        async def send_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                await send(message)
                return
            await send({"type": "http.response.body"})
            if message.get("more_body"):
                raise _BodyUnwanted

        try:
            await self._app({**scope, "method": "GET"}, receive, send_headers)
        except* _BodyUnwanted:
            pass
