"""The HTTP server: routes, access control, metrics and the chat page."""
