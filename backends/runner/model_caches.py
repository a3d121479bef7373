"""Sorts a model's layers into cache groups, and decides which arrays hold each group's blocks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple

from ferrule.core.cache_layout import ONE_GROUP, CacheGroup, CacheLayout, CachePool
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.model import Model
from ferrule.core.tree import Tree

_TYPICAL_LENGTH = 8192
"""Pools that cannot trade blocks are sized to fill up together on sequences of this length."""
_SHORT_LENGTH = 256
"""The fewest tokens of KV that are set aside for each state, however small states are."""
_STATES_PER_SEQUENCE = 3
"""Its own state, and room for snapshots."""
_MAX_SHARING_GROUPS = 8
"""Each group costs the host a block table and attention metadata in every step."""


class _Group(NamedTuple):
    group: CacheGroup
    layers: list[int]
    """Indices into `Model.attentions`."""


@dataclass
class SharedArrays(Sequence[Tree]):
    """The cache of each layer, where layers may share one: replacing it does so for them all."""

    arrays: list[Tree]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, layer: Any) -> Tree:
        return self.arrays[self.indices[layer]]

    def __setitem__(self, layer: int, array: Tree) -> None:
        self.arrays[self.indices[layer]] = array


class ModelCaches:
    """A model's cache groups, with each layer's array and metadata.

    The first layers of all the groups in a pool share one array, the second layers another, and so
    on. A block belongs to one group at a time, so they never meet in it.
    """

    def __init__(self, ops: Sequence[Any], groups: list[_Group], pools: list[CachePool]) -> None:
        self.layout = CacheLayout(tuple(each.group for each in groups), tuple(pools))
        places = {
            layer: (index, (group.pool, place))
            for index, (group, layers) in enumerate(groups)
            for place, layer in enumerate(layers)
        }
        arrays: dict[tuple[int, int], Any] = {}  # in the layers' order, with an op that can make it
        for layer, op in enumerate(ops):
            arrays.setdefault(places[layer][1], op)
        self._arrays = [(op, pool) for (pool, _), op in arrays.items()]
        self.array_indices = [list(arrays).index(places[layer][1]) for layer in range(len(ops))]
        users = [(op, places[layer][0]) for layer, op in enumerate(ops)]
        self.meta_users = list(dict.fromkeys(users))
        """Each op with each group that it serves. The layers of a pair share their metadata."""
        self.meta_indices = [self.meta_users.index(user) for user in users]

    def bytes_needed(self) -> tuple[int, int]:
        """Returns the bytes that the pools take with no blocks, and for each of `num_blocks`."""
        arrays = [(op.bytes_per_block(), self.layout.pools[pool]) for op, pool in self._arrays]
        per_block = sum(size * pool.ratio for size, pool in arrays)
        return sum(size * pool.base for size, pool in arrays), ceil(per_block)

    def allocate(self, num_blocks: int) -> tuple[Tree, ...]:
        sizes = self.layout.pool_sizes(num_blocks)
        return tuple(op.allocate(sizes[pool]) for op, pool in self._arrays)

    def describe(self, num_blocks: int) -> dict[str, str]:
        """Returns the line for the start-up log, if there are groups."""
        pools = []
        for pool, size in enumerate(self.layout.pool_sizes(num_blocks)):
            groups = [group for group in self.layout.groups if group.pool == pool]
            mib = (
                size * sum(op.bytes_per_block() for op, own in self._arrays if own == pool) / 2**20
            )
            if groups[0].is_recurrent:
                pools.append(
                    f"{size} states ({mib:,.1f} MiB), one for each running request or snapshot"
                )
            elif mib:
                kinds = (
                    f"a window of {g.window}" if g.window else "full attention" for g in groups
                )
                pools.append(
                    f"{size} blocks ({mib:,.1f} MiB) for {' and '.join(dict.fromkeys(kinds))}"
                )
        return {} if self.layout == ONE_GROUP else {"cache pools": "; ".join(pools)}


def plan_caches(model: Model[Any], settings: Settings, frees_windows: bool = True) -> ModelCaches:
    """Groups a model's layers by what they keep of a sequence: all, a window, or a state."""
    ops, size = model.attentions, settings.block_size
    frees_windows = frees_windows and model.shares_caches
    by_window: defaultdict[int | None, list[int]] = defaultdict(list)
    recurrent = []
    for layer, op in enumerate(ops):
        if getattr(op, "keeps_state", False):
            recurrent.append(layer)
            continue
        window = getattr(_attention_spec(op), "window", None)
        saves_blocks = window is not None and window + size < settings.max_model_len
        is_freed = frees_windows and saves_blocks and op.allows_freed_blocks
        by_window[window if is_freed else None].append(layer)
    windows = sorted(by_window, key=lambda window: -(window or 2**31)) or [None]
    kinds = [_Group(CacheGroup(window=window), by_window[window]) for window in windows]

    typical = min(settings.max_model_len, _TYPICAL_LENGTH)
    if len({_block_format(ops[layer]) for kind in kinds for layer in kind.layers}) == 1:
        groups = _equal_groups(kinds, typical, size)
        pools = [CachePool(ratio=float(len(groups)))]
    else:
        groups = [_Group(replace(group, pool=i), layers) for i, (group, layers) in enumerate(kinds)]
        pools = [_own_pool(group, typical, settings) for group, _ in groups]
    if recurrent:
        groups.append(_Group(CacheGroup(pool=len(pools), is_recurrent=True), recurrent))
        state_bytes = sum(ops[layer].bytes_per_block() for layer in recurrent)
        paged_bytes = sum(op.bytes_per_block() for op in ops) - state_bytes
        # States get as many bytes as KV, within what short and typical sequences would use.
        ratio = min(paged_bytes / state_bytes, size / _SHORT_LENGTH)
        least = _STATES_PER_SEQUENCE * size / typical
        pools.append(CachePool(max(ratio, least), _STATES_PER_SEQUENCE))
    return ModelCaches(ops, groups, pools)


def _attention_spec(op: Any) -> AttentionSpec | None:
    spec = getattr(op, "spec", None)
    spec = getattr(spec, "attention", spec)  # a fused block has one inside
    return spec if isinstance(spec, AttentionSpec) else None


def _block_format(op: Any) -> Hashable:
    """Returns a key that is equal for ops which lay out their blocks alike."""
    spec = _attention_spec(op)
    return (op.kind, op.name, op.bytes_per_block(), replace(spec, window=None)) if spec else op


def _equal_groups(kinds: list[_Group], length: int, block_size: int) -> list[_Group]:
    """Cuts each kind of layer into groups of one size. A last, smaller one wastes the rest."""

    def cut(size: int) -> list[_Group]:
        return [
            _Group(group, layers[start : start + size])
            for group, layers in kinds
            for start in range(0, len(layers), size)
        ]

    def cost(size: int) -> tuple[bool, int]:
        groups = cut(size)
        blocks = sum(group.peak_blocks(length, block_size, 1) for group, _ in groups)
        return len(groups) > max(_MAX_SHARING_GROUPS, len(kinds)), size * blocks

    return cut(min(range(max(len(kind.layers) for kind in kinds), 0, -1), key=cost))


def _own_pool(group: CacheGroup, length: int, settings: Settings) -> CachePool:
    """Sizes the pool of a group whose blocks are unlike those of the other groups."""
    if group.window is None:
        return CachePool()
    size = settings.block_size
    ratio = group.peak_blocks(length, size, 1) * size / length
    return CachePool(
        ratio, group.peak_blocks(settings.max_model_len, size, settings.limits.max_tokens)
    )
