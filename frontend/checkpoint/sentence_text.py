# BRIDGE
from ferrule.frontend.checkpoint.sentence_transformers_config import (
    check_text_settings,
    model_settings,
)

__all__ = ["check_text_settings", "model_settings"]
