"""Turns away requests for a foreign host, from a foreign site, or without the key."""

import hashlib
import hmac
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from forwardpass.server.errors import Refusal
from forwardpass.server.replies import error_response
from forwardpass.server.settings import ServerSettings

LOOPBACK = ("localhost", "127.0.0.1", "::1")


class SiteGuard:
    """Keeps out the web pages that a user visits, which can reach even a loopback server: by a
    cross-origin request, or by pointing a name of their own at it (DNS rebinding).
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app = app
        self.hosts = {*LOOPBACK, *map(host_name, settings.allowed_hosts)}
        self.origins = settings.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and (reason := self._objection(HTTPConnection(scope))):
            app = error_response(Refusal(403, reason), HTTPConnection(scope))
        await app(scope, receive, send)

    def _objection(self, request: HTTPConnection) -> str | None:
        host = request.headers.get("host", "localhost").lower()
        own_address = (request.scope.get("server") or ["localhost"])[0]
        if not _is_among(host_name(host), {*self.hosts, own_address}):
            return f"the host {host!r:.80} is not allowed: start the server with --allow-host"
        origin = request.headers.get("origin")
        if origin and not _is_among(origin, {*self.origins, f"http://{host}", f"https://{host}"}):
            return f"the origin {origin!r:.80} is not allowed: start the server with --allow-origin"
        return None


class KeyGuard:
    """Asks for the key on every path but the `public` ones, so a new route is guarded too."""

    def __init__(self, app: ASGIApp, key: str, public: Collection[str]) -> None:
        self.app = app
        self.digest = _digest(key)
        self.public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and not self._admits(request := HTTPConnection(scope)):
            reason = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            app = error_response(Refusal(401, reason), request)
        await app(scope, receive, send)

    def _admits(self, request: HTTPConnection) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        is_right = any(hmac.compare_digest(_digest(key.strip()), self.digest) for key in keys)
        return is_right or request.scope["path"] in self.public


def host_name(host: str) -> str:
    """`[::1]:8000` gives `::1`; what is no host and port stays as it is."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return host
    is_plain = parts.netloc == host and "@" not in host
    return parts.hostname if is_plain and parts.hostname else host


def _is_among(value: str, allowed: Collection[str]) -> bool:
    return value in allowed or "*" in allowed


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even give away the key's."""
    return hashlib.sha256(key.encode()).digest()
