# BRIDGE
from ferrule.server.openai.replies import ChatReply

__all__ = ["ChatReply"]
