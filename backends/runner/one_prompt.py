"""Runs a model on one whole prompt with no engine, for tools that look at more than tokens."""

from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.runner.functions import run_model
from ferrule.backends.runner.packing import Packer, StepRows
from ferrule.backends.runner.slots import SlotTable
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import A, Device
from ferrule.core.contract.model import Model
from ferrule.core.plan import Admission, Row, StepPlan
from ferrule.core.sampling import SamplingParams
from ferrule.core.tree import Tree


def hidden_states(
    model: Model[A], params: Tree, device: Device[A], settings: Settings, token_ids: Sequence[int]
) -> A:
    """One eager step, packed as the runner packs it, over KV that lasts for this call."""
    length = len(token_ids)
    rows = StepRows.of(StepPlan(last_chunks=(Row(request_id=0, slot=0, start=0, length=length),)))
    shape = rows.shape(settings.block_size)
    blocks = tuple(range(shape.table_width))
    slots = SlotTable(replace(settings, max_model_len=length), vocab_size=0)  # nothing is sampled
    slots.place(Admission(0, 0, tuple(token_ids), length, blocks, SamplingParams(), seed=0))
    kv = tuple(attention.allocate(len(blocks)) for attention in model.attentions)
    inputs = device.upload(Packer(slots, model, settings.block_size).model(rows, shape))
    return run_model(model, params, kv, inputs)[0]
