"""Turns a conversation into a prompt, whatever its chat template is able to show."""
