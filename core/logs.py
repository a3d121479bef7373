"""Sets up logging for Ferrule's own processes. As a library it leaves logging to its caller."""

import logging

# These libraries' warnings are escaped too, since an exception may quote a client's text.
_LIBRARIES = ("uvicorn.error", "asyncio")


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters and indents further lines, so no text can forge a record."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(_printable, super().format(record).split("\n")))


def configure_logging(*loggers: str) -> None:
    """Sends the records of Ferrule and the named loggers, from INFO up, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    levels = dict.fromkeys(_LIBRARIES, logging.WARNING)
    for name, level in (levels | dict.fromkeys(("ferrule", *loggers), logging.INFO)).items():
        logger = logging.getLogger(name)
        if not logger.handlers:
            logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False  # a device runtime may give the root logger a handler of its own


def _printable(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
