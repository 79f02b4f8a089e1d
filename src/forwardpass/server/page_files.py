"""Serves the chat page from memory, so that no request names a file to read."""

from dataclasses import dataclass
from importlib import resources
from itertools import chain
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # the browser refuses to parse any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class PageFile:
    content: bytes
    media_type: str

    async def respond(self, request: Request) -> Response:
        return Response(self.content, headers=_HEADERS, media_type=self.media_type)


def page_files() -> dict[str, PageFile]:
    """By the path at which each is served."""
    files = {}
    folders = (resources.files(f"forwardpass.{part}") / "page" for part in ("server", "inspection"))
    for file in chain.from_iterable(folder.iterdir() for folder in folders):
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            files[path] = PageFile(file.read_bytes(), media_type)
    return files
