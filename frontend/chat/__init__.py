"""Conversations: what goes into a chat template, and the reasoning and calls that come out."""
