"""Turns each row of a plan into one call of the runtime, over KV gathered from a paged pool."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from ferrule.backends.sdk import (
    Admission,
    ConfigError,
    EngineConfig,
    Executor,
    MemoryPlan,
    ModelError,
    PendingStep,
    Row,
    Settings,
    StepOutput,
    StepPlan,
)

from .sampling import sample, score

_POOL_BYTES = 2**26


@dataclass
class _Slot:
    admission: Admission
    token_ids: list[int]
    """The admitted tokens, then the sampled ones. A decode row does not carry its input token."""
    block_ids: list[int]


@dataclass
class _Finished(PendingStep):
    output: StepOutput

    def result(self) -> StepOutput:
        return self.output


class WholeExecutor(Executor):
    """Runs each step synchronously, one row at a time."""

    def __init__(self, config: EngineConfig, settings: Settings) -> None:
        if config.attention_backend is not None:
            raise ConfigError("--attention-backend: device 'whole' has only its runtime's own")
        self._config = config
        self._block_size = settings.block_size
        self._slots: dict[int, _Slot] = {}

    def load(self) -> None:
        if self._config.spec.architecture not in ("LlamaForCausalLM", "Qwen3ForCausalLM"):
            raise ModelError(f"device 'whole' cannot run {self._config.spec.architecture}")
        if self._config.spec.pooling:
            raise ModelError("device 'whole' can only generate")
        layout = AutoConfig.for_model(**self._config.spec.config)
        self._model = AutoModelForCausalLM.from_config(layout, dtype=torch.float32).eval()
        self._entry_shape = layout.num_hidden_layers, 2, layout.num_key_value_heads, layout.head_dim
        if self._config.load_format == "dummy":
            return
        unread = {name for name, _ in self._model.named_parameters()}  # a tied head is not listed
        for tensors in map(load_file, self._config.spec.weight_files):
            self._model.load_state_dict(tensors, strict=False)
            unread -= tensors.keys()
        if unread:
            raise ModelError(f"the checkpoint lacks the tensor {min(unread)}")

    def plan_memory(self) -> MemoryPlan:
        block_bytes = self._block_size * torch.Size(self._entry_shape).numel() * 4
        budget = self._config.kv_cache_memory_bytes or _POOL_BYTES
        return MemoryPlan(self._config.num_kv_blocks or budget // block_bytes, block_bytes)

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        self._pool = torch.zeros(num_blocks, self._block_size, *self._entry_shape)

    def warm_up(self) -> None:
        """Does nothing, because this runtime compiles nothing."""

    def submit(self, plan: StepPlan) -> PendingStep:
        # An admission overwrites its slot, so `finished` and `preempted` need no work here.
        for new in plan.admitted:
            self._slots[new.slot] = _Slot(new, list(new.token_ids), list(new.block_ids))
        # A row may read blocks that another writes in this step. The writer starts earlier.
        logits = {row: self._forward(row) for row in sorted(plan.rows, key=lambda row: row.start)}

        failed = [
            row.request_id for row in plan.sampled_rows if not logits[row][-1].isfinite().all()
        ]
        output, masks = StepOutput(token_ids=[], non_finite=tuple(failed)), dict(plan.token_masks)
        for row in plan.context_chunks + plan.last_chunks:
            admission = self._slots[row.slot].admission
            if admission.scores_prompt:
                following = admission.token_ids[row.start + 1 : admission.num_prompt_tokens]
                output.prompt_logprobs[row.request_id] = [
                    score(*pair, admission.params.prompt_logprobs or 0)
                    for pair in zip(logits[row], following, strict=False)
                ]
        for row in plan.sampled_rows:
            slot, last = self._slots[row.slot], logits[row][-1]
            token_id = sample(
                last.nan_to_num(0, 0, 0), slot.admission, slot.token_ids, masks.get(row.slot)
            )
            slot.token_ids.append(token_id)
            output.token_ids.append([token_id])
            if (num_top := slot.admission.params.logprobs) is not None:
                output.logprobs[row.request_id] = [score(last, token_id, num_top)]
        return _Finished(output)

    def close(self) -> None:
        for name in ("_model", "_pool"):
            vars(self).pop(name, None)

    def describe(self) -> dict[str, str]:
        return {"device": f"whole ({type(self._model).__name__} of transformers)"}

    @torch.no_grad()
    def _forward(self, row: Row) -> Tensor:
        """Runs one row, stores its KV, and returns `[row.length, vocab]` logits."""
        slot, start, end = self._slots[row.slot], row.start, row.start + row.length
        slot.block_ids += row.new_block_ids
        positions = torch.arange(end)
        blocks = torch.tensor(slot.block_ids)[positions // self._block_size]
        offsets = positions % self._block_size

        cache = DynamicCache()
        past = self._pool[blocks[:start], offsets[:start]].movedim(0, 3)
        for layer, (keys, values) in enumerate(past):  # each is [kv_heads, start, head_size]
            cache.update(keys[None], values[None], layer)
        logits = self._model(torch.tensor([slot.token_ids[start:end]]), cache=cache).logits
        entries = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        self._pool[blocks[start:], offsets[start:]] = entries.movedim(3, 0)[start:]
        return logits[0]
