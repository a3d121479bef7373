"""The streaming parsers that split a response into reasoning, text and tool calls."""
