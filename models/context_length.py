"""Derives a model's maximum context length from its config."""

from typing import Any

from ferrule.core.errors import ModelError


def resolve_longrope(config: dict[str, Any]) -> int | None:
    """Fills in longrope's `factor`, and returns the length past which its long factors apply."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or rope.get("rope_type") != "longrope":
        return None
    trained = positive_int(rope, "original_max_position_embeddings")
    rope["factor"] = rope.get("factor") or max_context_length(config) / trained
    return trained


def positive_int(config: dict[str, Any], *keys: str) -> int:
    """Returns the value of the first of `keys` that the config has, which must be positive."""
    value = next((config[key] for key in keys if key in config), None)
    if type(value) is not int or value < 1:
        raise ModelError(f"config.json has no positive {keys[0]}")
    return value


def max_context_length(config: dict[str, Any]) -> int:
    """Returns the number of positions that the model has, after rope scaling."""
    positions = positive_int(config, "max_position_embeddings", "n_positions")
    # These kinds stretch the trained length by their factor. For the others, such as llama3,
    # max_position_embeddings is the stretched length already.
    rope: Any = config.get("rope_parameters")
    match rope:
        case {"rope_type": "yarn" | "linear", "factor": int(factor) | float(factor)}:
            trained = rope.get("original_max_position_embeddings") or positions
            return max(1, int(trained * factor))
    return positions
