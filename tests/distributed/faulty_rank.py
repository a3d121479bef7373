"""A plugin whose second rank has a wrong graph, and hangs once a file named `hang` exists."""

import time
from pathlib import Path

from ferrule.backends.sdk import hookimpl
from ferrule.backends.sdk_torch import HostCollectives
from tests.conformance.faults import SoundBackend, StaticCapturer, StaticGraph


class WrongLogprobs(StaticGraph):
    def run(self, *arguments):
        outputs, state = super().run(*arguments)
        if self.key.function == "head_with_logprobs":
            outputs.token_logprobs.sub_(1)
        return outputs, state


class HangingCollectives(HostCollectives):
    def all_reduce_in_place(self, x):
        if self.rank and Path("hang").exists():
            time.sleep(3600)
        return super().all_reduce_in_place(x)


class FaultyRankBackend(SoundBackend):
    name = "faulty-rank"

    def self_checks(self):
        return True

    def create_collectives(self, device):
        return HangingCollectives(self.placement)

    def create_capturer(self, device):
        capturer = StaticCapturer(device)
        capturer.graph_class = WrongLogprobs if self.placement.rank else StaticGraph
        return capturer


@hookimpl
def ferrule_register_backends():
    return [FaultyRankBackend]
