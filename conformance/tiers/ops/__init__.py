"""Checks the device, then each op against its definition."""
