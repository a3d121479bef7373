"""The text that stands in for an image, a file or audio in a tool's result.

The model chose to make the call, so a 400 would end an agent's run through no fault of the client.
"""


def note_for(what: str) -> str:
    """Tells the model that something, such as "An image", is missing."""
    return f"[{what} was left out here, because you can read only text.]"
