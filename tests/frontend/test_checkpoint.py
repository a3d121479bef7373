# BRIDGE
from tests.frontend.checkpoint.helpers import edit  # noqa: F401
