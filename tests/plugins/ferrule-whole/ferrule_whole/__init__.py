"""An example backend with its own executor, in which transformers runs the whole model.

It uses none of Ferrule's models, ops or runner. Ferrule still schedules, manages blocks and serves.
"""

from ferrule.backends.sdk import Backend, Capabilities, Executor, Plugins, Probe, hookimpl


class WholeBackend(Backend):
    """A float32 backend for Llama and Qwen3 that runs on transformers."""

    name = "whole"
    contract_version = 1

    @classmethod
    def probe(cls) -> Probe:
        return Probe(available=True, detail="transformers, as a whole-model runtime")

    def capabilities(self) -> Capabilities:
        return Capabilities(dtypes=("float32",), overlap=False)

    def create_executor(self, plugins: Plugins, rank: int) -> Executor:
        from .executor import WholeExecutor

        return WholeExecutor(self.config, self.settings)


@hookimpl
def ferrule_register_backends() -> list[type[Backend]]:
    return [WholeBackend]
