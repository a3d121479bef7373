"""The routes that serve the chat page's files from `page/`."""

from importlib.resources import files

from fastapi import APIRouter, Response

_FOLDER = files("ferrule.server") / "page"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/{file.name}": (file.name, media_type)
    for file in _FOLDER.iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
"""The file name and media type for each URL path."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def add_route(path: str, name: str, media_type: str) -> None:
        content = (_FOLDER / name).read_bytes()

        @router.get(path)
        async def send_file() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for path, (name, media_type) in PAGE_FILES.items():
        add_route(path, name, media_type)
    return router
