"""The path of a request as the routers see it."""

from starlette.types import Scope


def route_path(scope: Scope) -> str:
    """Returns the request's path without the prefix of --root-path, which a proxy may keep."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path
