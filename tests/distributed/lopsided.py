"""A plugin whose second rank has a wrong graph, which only the self-check can notice."""

from ferrule.backends.sdk import hookimpl
from tests.conformance.faults import SoundBackend, StaticCapturer, StaticGraph


class WrongLogprobs(StaticGraph):
    def run(self, *arguments):
        outputs, state = super().run(*arguments)
        if self.key.function == "head_with_logprobs":
            outputs.token_logprobs.sub_(1)
        return outputs, state


class LopsidedBackend(SoundBackend):
    name = "lopsided"

    def self_checks(self):
        return True

    def create_capturer(self, device):
        capturer = StaticCapturer(device)
        capturer.graph_class = WrongLogprobs if self.placement.rank else StaticGraph
        return capturer


@hookimpl
def ferrule_register_backends():
    return [LopsidedBackend]
