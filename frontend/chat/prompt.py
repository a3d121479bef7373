# BRIDGE
from typing import Any

from ferrule.frontend.chat.renderer import ChatRenderer
from ferrule.frontend.tokenizer import TokenizedPrompt


def chat_prompt(
    chat: Any, tokenizer: Any, config: Any, most: Any, defaults: Any
) -> TokenizedPrompt:
    renderer = ChatRenderer(tokenizer, config, defaults)
    renderer._templates = vars(tokenizer).setdefault("_bridge", {})
    return renderer.render(chat, most)
