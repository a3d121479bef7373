# BRIDGE
from ferrule.frontend.chat.text_cursor import WHITESPACE

SPACE = WHITESPACE
