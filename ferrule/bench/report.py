"""A benchmark's results, as JSON and as a table."""

from pydantic import BaseModel
from rich.table import Table
from rich.text import Text


class WorkloadResult(BaseModel):
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float
    """The median of `runs`."""
    runs: list[float]
    share_of_read_bandwidth: float | None
    share_of_fma_rate: float | None


class Report(BaseModel):
    version: int = 1
    """Of this format. Fields may be added without raising it."""
    ferrule_version: str
    model: str
    engine: dict[str, str]
    read_bytes_per_second: float | None
    flops_per_second: float | None
    workloads: list[WorkloadResult]

    def table(self) -> Table:
        limits = "This device or model gives no limits to compare with."
        if self.read_bytes_per_second and self.flops_per_second:
            limits = (
                f"Measured in this run: {self.read_bytes_per_second / 1e9:,.1f} GB/s read, "
                f"{self.flops_per_second / 1e9:,.0f} GFLOP/s"
            )
        table = Table("workload", title=Text(self.model), caption=limits)
        for heading in ("tokens/s", "range", "of bandwidth", "of FMA rate"):
            table.add_column(heading, justify="right")
        for result in self.workloads:
            shares = result.share_of_read_bandwidth, result.share_of_fma_rate
            table.add_row(
                f"{result.name} {result.requests} x {result.prompt_tokens}+{result.output_tokens}",
                f"{result.tokens_per_second:,.1f}",
                f"{min(result.runs):,.0f} to {max(result.runs):,.0f}",
                *("-" if share is None else f"{share:.0%}" for share in shares),
            )
        return table
