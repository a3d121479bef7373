"""The requests that run on the engine, by URL, for callers that do not come through HTTP.

`await ENDPOINTS[url].run(context, body)` takes and returns JSON text. It raises a `FerruleError`,
which `ApiError.of` turns into the status and the body that the route would have sent.
"""

from typing import Any

from ferrule.server.anthropic import routes as anthropic_routes
from ferrule.server.generation import GenerationEndpoint
from ferrule.server.openai import routes as openai_routes
from ferrule.server.pooling import routes as pooling_routes
from ferrule.server.responses import routes as responses_routes

ENDPOINTS: dict[str, GenerationEndpoint[Any] | pooling_routes.PoolingEndpoint] = {
    **openai_routes.ENDPOINTS,
    **responses_routes.ENDPOINTS,
    **anthropic_routes.ENDPOINTS,
    **pooling_routes.ENDPOINTS,
}
