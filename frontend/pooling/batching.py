# BRIDGE
from typing import Any


async def run_pooling(dispatcher: Any, request: Any) -> None:
    await dispatcher.run_pooling(request)
