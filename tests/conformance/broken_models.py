"""A correct fused block, and fused blocks and replacement models with one fault each."""

from dataclasses import replace

from ferrule.backends import sdk, sdk_models
from tests.conformance.faults import caught_by


class SoundBlock(sdk_models.DecoderBlock):
    """A block made of the device's own ops, with every feature."""

    name = "sound"
    composite = True
    extras = frozenset({"bias", "window", "qk_norm", "softcap", "quantization", "tensor_parallel"})

    def __init__(self, spec, ops):
        super().__init__(spec, ops)
        self.norm, self.add = ops.get(sdk.RMSNorm, spec.norm), ops.get(sdk.Add)
        self.qkv, self.out = ops.get(sdk.Linear, spec.qkv), ops.get(sdk.Linear, spec.out)
        self.mlp = ops.get(sdk.GatedMLP, spec.mlp)

    def pack(self, weights):
        norms = (self.device.store(each, "float32") for each in (*weights.norms, *weights.qk_norms))
        packed = self.qkv.pack(*weights.qkv), self.out.pack(*weights.out)
        return *packed, self.mlp.pack(*weights.mlp), *norms

    def __call__(self, params, x, rope_table, kv, meta):
        qkv, out, mlp, first, second, *qk_norms = params
        q, k, v = self.qkv(qkv, self.norm(first, x))
        y, kv = self.attend(sdk.AttentionParams(rope_table, *qk_norms), q, k, v, kv, meta)
        x = self.add(x, self.all_reduce(*self.out(out, y)))
        return self.add(x, self.all_reduce(self.mlp(mlp, self.norm(second, x)))), kv

    def attend(self, *arguments):
        return self.attention(*arguments)


@caught_by("models.fused-blocks")
class BlockWithOneNormWeight(SoundBlock):
    def pack(self, weights):
        return super().pack(replace(weights, norms=[weights.norms[0]] * 2))


@caught_by("models.fused-blocks")
class BlockThatIgnoresItsWindow(SoundBlock):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, attention=replace(spec.attention, window=None)), ops)


@caught_by("models.fused-blocks")
class BlockThatLosesItsKV(SoundBlock):
    def attend(self, params, q, k, v, kv, meta):
        scratch = sdk.map_leaves(lambda leaf: leaf.clone(), kv)
        return super().attend(params, q, k, v, scratch, meta)[0], kv


@caught_by("models.replacements")
class MistralWithNoWindow(sdk_models.LlamaForCausalLM):
    architecture = "MistralForCausalLM"
