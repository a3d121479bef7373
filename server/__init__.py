"""The HTTP server: a folder for each protocol, and `app.py`, which lists their routers."""
