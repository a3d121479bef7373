"""Prints the table of backends for `ferrule devices`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ferrule.core.plugins import Plugins


def show_devices(plugins: Plugins) -> None:
    table = Table("device", "status", "plugin", "detail", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    # `Text`, because rich would read the brackets of "pip install x[cuda]" as markup.
    for entry in plugins.devices():
        status = Text("ready", "green") if entry.probe.available else Text("unavailable", "yellow")
        table.add_row(Text(entry.name), status, Text(entry.plugin), Text(entry.probe.detail))
    for plugin, error in plugins.errors.items():
        table.add_row("-", Text("broken", "red"), Text(plugin), Text(error))
    Console().print(table)
