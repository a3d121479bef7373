"""Chat: renders conversations as prompts, and parses reasoning and tool calls from responses."""
