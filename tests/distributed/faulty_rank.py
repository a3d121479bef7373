"""A plugin whose second rank has a wrong graph, and hangs once a file named `hang` exists."""

import time
from pathlib import Path

from ferrule.backends.sdk import hookimpl
from tests.conformance.faults import HostDevice, SoundBackend, StaticCapturer, StaticGraph


class WrongLogprobs(StaticGraph):
    def run(self, *arguments):
        outputs, state = super().run(*arguments)
        if self.key.function == "head_with_logprobs":
            outputs.token_logprobs.sub_(1)
        return outputs, state


class HangingDevice(HostDevice):
    def upload(self, tree):
        if Path("hang").exists():
            time.sleep(3600)
        return super().upload(tree)


class FaultyRankBackend(SoundBackend):
    name = "faulty-rank"

    def self_checks(self):
        return True

    def create_device(self, rank):
        return HangingDevice() if self.placement.rank else HostDevice()

    def create_capturer(self, device):
        capturer = StaticCapturer(device)
        capturer.graph_class = WrongLogprobs if self.placement.rank else StaticGraph
        return capturer


@hookimpl
def ferrule_register_backends():
    return [FaultyRankBackend]
