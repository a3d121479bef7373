"""Runs the plugins in docs/layers.md, and other fused blocks, against transformers."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from ferrule.backends import sdk, sdk_models
from ferrule.bench.cost import model_costs
from ferrule.conformance import Status, run_conformance
from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.conformance.broken_models import SoundBlock
from tests.distributed.tensor_parallel.test_sharding import on_every_rank
from tests.models.devices import on_slow_devices, options_for
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, pool, random_prompts

PAGE = (Path(__file__).parents[2] / "docs/layers.md").read_text()
FAMILY, BLOCK, LAYER = re.findall(r"```python\n(.*?)```", PAGE, re.S)
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}


class OwnCacheBlock(SoundBlock, sdk_models.KVCache):
    """Keeps the KV and the meta in trees of its own, which no attention op could read."""

    name = "own"
    composite = False

    def __init__(self, spec, ops):
        super().__init__(spec, ops)
        self.inner = ops.get(sdk.Attention, spec.attention)

    def bytes_per_block(self):
        return self.inner.bytes_per_block()

    def allocate(self, num_blocks):
        return {"pages": self.inner.allocate(num_blocks)}

    def prepare(self, batch):
        return {"layout": self.inner.prepare(batch)}

    def attend(self, params, q, k, v, kv, meta):
        y, pages = self.inner(params, q, k, v, kv["pages"], meta["layout"])
        return y, {"pages": pages}


class OwnKindOp(OwnCacheBlock):
    kind = "own_block"


class OwnKindBlock(sdk_models.Block):
    """Fuses a block through nothing but the stable members, with an op of the plugin's kind."""

    def build(self, builder):
        mixer, hidden = self.mixer, self.mixer.hidden_size
        heads = {key: getattr(mixer, key) for key in ("num_heads", "num_kv_heads", "head_size")}
        q, kv = (count * mixer.head_size for count in (mixer.num_heads, mixer.num_kv_heads))
        size = builder.settings.block_size
        spec = sdk_models.DecoderBlockSpec(
            norm=sdk.NormSpec(hidden, self.mixer_norm.eps),
            qkv=sdk.LinearSpec(hidden, (q, kv, kv)),
            attention=sdk.AttentionSpec(**heads, scale=mixer.head_size**-0.5, block_size=size),
            out=sdk.LinearSpec(q, (hidden,)),
            mlp=sdk.GatedMLPSpec(hidden, self.mlp.intermediate_size, self.mlp.activation),
        )
        self.op = builder.ops.get(OwnKindOp, spec)
        self.cache = builder.add_cache(self.op)
        mixer.rope.build(builder)

    def load(self, reader):
        def read(names, spec):
            outputs = list(map(sdk_models.Shard.whole, spec.out_features))
            inputs = sdk_models.Shard.whole(spec.in_features)
            return reader.read_linear(names, outputs, inputs, bias=False)

        reader, spec, mlp = reader.under(f"{self.name}."), self.op.spec, self.mlp
        up = read(mlp.up_names, sdk.LinearSpec(mlp.hidden_size, (mlp.intermediate_size,) * 2))
        down = read([mlp.down_name], sdk.LinearSpec(mlp.intermediate_size, (mlp.hidden_size,)))
        weights = sdk_models.DecoderBlockWeights(
            norms=self.mixer_norm.read(reader) + self.mlp_norm.read(reader),
            qk_norms=[],
            qkv=read(self.mixer.qkv_names, spec.qkv),
            out=read([self.mixer.out_name], spec.out),
            mlp=sdk_models.LinearWeights(up.weights + down.weights, []),
        )
        return self.op.pack(weights)

    def __call__(self, params, x, residual, context):
        kv, cache, table = context.kv, self.cache, self.mixer.rope.table(context)
        x, kv[cache] = self.op(params, x, table, kv[cache], context.metas[cache])
        return x, None


class OwnKindLlama(sdk_models.LlamaForCausalLM):
    @classmethod
    def make_block(cls, config, index):
        return OwnKindBlock(**vars(super().make_block(config, index)))


def plugins_with(source, device="cpu"):
    """Adds a plugin: an example's text, with `device` for its "acme", or its hooks by kind."""
    plugin = sys.modules["layers_example"] = ModuleType("layers_example")  # dataclasses look there
    if isinstance(source, str):
        exec(source.replace('name == "acme"', f'name == "{device}"'), vars(plugin))
    else:
        vars(plugin).update({f"ferrule_register_{k}": sdk.hookimpl(v) for k, v in source.items()})
    plugins = sdk.Plugins.discover()
    plugins.add("acme", plugin)
    return plugins


COMPOSITE = {"ops": lambda: [SoundBlock]}
OWN_KIND = {"ops": lambda: [OwnKindOp], "models": lambda: {"LlamaForCausalLM": OwnKindLlama}}
CASES = {  # the plugin, the checkpoint, and what the start-up log must say
    "family": (FAMILY, "granite", GRANITE, "Granite of plugin acme$"),
    "block": (BLOCK, "mistral", {"sliding_window": 9}, r"acme \(decoder_block\)"),
    "layer": (LAYER, "qwen3", {}, r"AcmeQwen3 .* in place of the built-in one.*acme_swiglu"),
    "composite": (COMPOSITE, "qwen3", {"attention_bias": True}, r"sound \(decoder_block\)"),
    "own-cache": ({"ops": lambda: [OwnCacheBlock]}, "llama", {}, r"own \(decoder_block\)"),
    "own-kind": (OWN_KIND, "llama", {}, r"own \(own_block\)"),
}


def check(model, plugins, logged, **options):
    prompts = random_prompts(21, 2)
    with open_engine(model, plugins, **options) as engine:
        outputs = generate(engine, prompts, greedy(3, logprobs=1, prompt_logprobs=0))
        described, stats = engine.executor.describe(), engine.stats()
    assert re.search(logged, "\n".join(described.values()), re.S | re.M), described
    assert stats.graph_replays > 0 or options["device"] == "portable"
    assert max(map(Reference(model).largest_error, prompts, outputs)) < 2e-4


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *((case, "cpu") for case in CASES),
        *(pytest.param(case, "portable", marks=pytest.mark.slow) for case in CASES),
        *on_slow_devices(CASES, in_ci=["block"]),
    ],
)
def test_a_plugin_matches_transformers_in_graphs(tmp_path, case, device):
    source, family, overrides, logged = CASES[case]
    model = save_tiny_model(tmp_path, family, **overrides)
    check(model, plugins_with(source, device), logged, **options_for(device, tokens=16))


@pytest.mark.parametrize("case", ["family", "block", "layer", "composite"])
def test_a_plugin_matches_transformers_when_sharded(tmp_path, case):
    source, family, overrides, logged = CASES[case]
    model, prompts = save_tiny_model(tmp_path, family, **overrides), random_prompts(26, 9)

    def work(engine):
        assert re.search(logged, "\n".join(engine.executor.describe().values()), re.S | re.M)
        return generate(engine, prompts, greedy(3, logprobs=1, prompt_logprobs=0))

    first, second = on_every_rank(model, 2, work, plugins_with(source))
    assert first == second
    assert max(map(Reference(model).largest_error, prompts, first)) < 2e-4


def test_the_family_is_short_and_embeds(tmp_path):
    assert len(FAMILY.splitlines()) <= 40
    model, prompts = save_tiny_model(tmp_path, "granite", head="", **GRANITE), random_prompts(9)
    with open_engine(model, plugins_with(FAMILY), device="cpu", max_model_len=32) as engine:
        mode, rows = engine.config.spec.pooling.mode, pool(engine, prompts)
    hidden = Reference(model).model.model(torch.tensor(prompts)).last_hidden_state.detach()
    expected = {"mean": hidden.mean(1), "last": hidden[:, -1]}[mode]
    torch.testing.assert_close(rows, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1]}),  # between unfused blocks
    ],
)
def test_one_op_fuses_other_families(tmp_path, family, overrides):
    model = save_tiny_model(tmp_path, family, **overrides)
    check(model, plugins_with(COMPOSITE), "decoder_block", **options_for("cpu"))


@pytest.mark.parametrize(
    ("family", "options", "warning"),
    [
        ("qwen2", {}, "it has no bias"),
        ("qwen3", {}, "it has no qk_norm"),
        ("llama", {"quantization": "int8"}, "it has no quantization"),
        ("llama", {"attention_backend": "portable"}, None),
        ("gemma2", {}, None),
    ],
)
def test_a_block_that_the_op_does_not_claim_runs_unfused(
    tmp_path, family, options, warning, caplog
):
    model = save_tiny_model(tmp_path, family)
    with open_engine(model, plugins_with(BLOCK), device="cpu", **options) as engine:
        assert "decoder_block" not in engine.executor.describe()["ops"]
    notes = [message for message in caplog.messages if "decoder_block" in message]
    assert notes == [f"decoder_block falls back to separate ops (acme: {warning})"] * bool(warning)


def test_another_device_keeps_the_built_in_model(tmp_path):
    model, plugins = save_tiny_model(tmp_path, "qwen3"), plugins_with(LAYER, "portable")
    with open_engine(model, plugins, device="cpu") as engine:
        assert "model class" not in engine.executor.describe()


def test_the_frontend_asks_the_class_that_the_workers_will_run(tiny_llama):
    class Unsplit(sdk_models.LlamaForCausalLM):
        @classmethod
        def traits(cls, config):
            return sdk.ModelTraits(reserved_positions=12)

    def models(backend):
        return {"LlamaForCausalLM": Unsplit} if type(backend) is auto else {}

    plugins = plugins_with({"models": models})
    auto = plugins.choose_backend("auto")
    configs = [
        resolve_config(EngineOptions(model=str(tiny_llama), device=device), plugins)
        for device in ("auto", "portable")
    ]
    assert [(each.device, each.spec.max_length) for each in configs] == [
        (auto.name, 500),
        ("portable", 512),
    ]


def test_a_layer_of_unknown_cost_gives_no_roofline(tmp_path):
    plugins, precision = plugins_with(LAYER), sdk.Precision("float32", "float32", "float32")
    options = EngineOptions(model=str(save_tiny_model(tmp_path, "qwen3")), device="cpu")
    spec = resolve_config(options, plugins).spec
    assert model_costs(plugins.model(spec.architecture), spec, precision)
    assert model_costs(sys.modules["layers_example"].AcmeQwen3, spec, precision) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "detail"),
    [
        (BLOCK, "models.fused-blocks", "llama, mistral, phi3"),
        (LAYER, "models.replacements", "qwen3"),
    ],
    ids=["block", "layer"],
)
def test_the_suite_proves_the_examples_and_blames_them_for_nothing(tmp_path, source, name, detail):
    model = save_tiny_model(tmp_path, "qwen3" if source is LAYER else "llama")
    only = ["models", "checkpoint"]
    report = run_conformance(
        "cpu", plugins=plugins_with(source), profile="small", only=only, model=str(model)
    )
    assert report.passed, report.summary()
    assert (report[name].status, report[name].detail) == (Status.PASSED, detail)
    assert report["checkpoint.engine"].status is Status.PASSED
