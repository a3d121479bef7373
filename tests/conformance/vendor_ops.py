"""Correct ops in plain torch, as a vendor would first write them, for `vendor_bugs` to break."""

import torch
from torch.nn import functional

from ferrule.backends import sdk
from ferrule.backends.sdk_torch import to_tensor

FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


def floats(arrays):
    return tuple(to_tensor(array.copy()).float() for array in arrays)


class Linear(sdk.Linear):
    def pack(self, weights, biases=()):
        return floats(weights), floats(biases)

    def __call__(self, params, x):
        weights, biases = params
        pairs = zip(weights, biases or [0] * len(weights), strict=True)
        return tuple(self.one(x.float(), *pair).to(x.dtype) for pair in pairs)

    def one(self, x, weight, bias):
        return x @ weight.T + bias


class RMSNorm(sdk.RMSNorm):
    def __call__(self, weight, x):
        runs = x.float().unflatten(1, (-1, self.spec.size))
        return self.finish(runs * self.scale(runs), weight).flatten(1).to(x.dtype)

    def scale(self, runs):
        return torch.rsqrt(runs.square().mean(-1, keepdim=True) + self.spec.eps)

    def finish(self, normalised, weight):
        return normalised * weight


class LayerNorm(sdk.LayerNorm):
    def __call__(self, weight, bias, x):
        return self.finish(self.normalise(x.float()), weight, bias).to(x.dtype)

    def normalise(self, x):
        return functional.layer_norm(x, x.shape[1:], eps=self.spec.eps)

    def finish(self, normalised, weight, bias):
        return normalised * weight + bias


class Rope(sdk.Rope):
    def __call__(self, table, positions, x):
        cos, sin = self.rows(table, positions.long())[:, None].chunk(2, -1)
        return self.turn(x.float().unflatten(1, (-1, self.spec)), cos, sin).flatten(1).to(x.dtype)

    def rows(self, table, positions):
        return table[positions]

    def turn(self, heads, cos, sin):
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class GatedActivation(sdk.GatedActivation):
    def __call__(self, gate, up):
        return (self.function(gate.float()) * up.float()).to(gate.dtype)

    def function(self, x):
        return FUNCTIONS[self.spec](x)


class Embedding(sdk.Embedding):
    def pack(self, table):
        return self.device.store(table, self.precision.activations)

    def __call__(self, params, token_ids):
        return params[token_ids.long()]
