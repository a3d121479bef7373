"""Transformer blocks: a mixer and an MLP, with norms and residual connections around them."""

from abc import abstractmethod
from dataclasses import dataclass

from ferrule.core.contract.device import A
from ferrule.core.contract.optional import Activate, ActivateSpec
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, FeedForward, ForwardContext, Layer, Mixer
from ferrule.models.layers.norm import Norm
from ferrule.models.loader.reader import WeightReader


@dataclass(kw_only=True)
class BaseBlock(Layer[A]):
    """One of a model's repeated layers, which adds to the residual stream."""

    name: str
    """The block's module name in the checkpoint. Its layers' names are relative to it."""

    @abstractmethod
    def layers(self) -> list[Layer[A]]:
        """Lists the block's layers, in the order of their params."""

    def build(self, builder: Builder[A]) -> None:
        for layer in self.layers():
            layer.build(builder)

    def load(self, reader: WeightReader) -> Tree:
        return tuple(layer.load(reader.under(f"{self.name}.")) for layer in self.layers())

    @abstractmethod
    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, A | None]:
        """Returns the block's output, and any residual that has yet to be added to it.

        The next norm does that addition, in one fused op. The first block gets no residual.
        """


@dataclass(kw_only=True)
class Block(BaseBlock[A]):
    """A mixer and an MLP, each with a norm. A subclass decides where the norms go."""

    mixer_norm: Norm[A]
    mixer: Mixer[A]
    mlp_norm: Norm[A]
    mlp: FeedForward[A]

    def layers(self) -> list[Layer[A]]:
        return [self.mixer_norm, self.mixer, self.mlp_norm, self.mlp]


class PreNormBlock(Block[A]):
    """A block that normalises the inputs of its mixer and its MLP, as Llama's does."""

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, A]:
        mixer_norm, mixer, mlp_norm, mlp = params
        x, residual = self.mixer_norm.add(mixer_norm, x, residual)
        x, residual = self.mlp_norm.add(mlp_norm, self.mixer(mixer, x, context), residual)
        return self.mlp(mlp, x), residual


@dataclass(kw_only=True)
class ScaledBlock(Block[A]):
    """A pre-norm block that scales what its mixer and its MLP add, as Granite's does."""

    scale: float

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        spec = ActivateSpec("identity", outer=self.scale)
        self._scaled: Activate[A] = builder.ops.get(Activate, spec)

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, A]:
        mixer_norm, mixer, mlp_norm, mlp = params
        x, residual = self.mixer_norm.add(mixer_norm, x, residual)
        x = self._scaled(self.mixer(mixer, x, context))
        x, residual = self.mlp_norm.add(mlp_norm, x, residual)
        return self._scaled(self.mlp(mlp, x)), residual


class PostNormBlock(Block[A]):
    """A block that normalises after each residual addition, as BERT's does."""

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, None]:
        mixer_norm, mixer, mlp_norm, mlp = params
        x, _ = self.mixer_norm.add(mixer_norm, self.mixer(mixer, x, context), x)
        x, _ = self.mlp_norm.add(mlp_norm, self.mlp(mlp, x), x)
        return x, None


@dataclass(kw_only=True)
class SandwichBlock(Block[A]):
    """A block that normalises the inputs and the outputs of its mixer and MLP, as Gemma's does."""

    post_mixer_norm: Norm[A]
    post_mlp_norm: Norm[A]

    def layers(self) -> list[Layer[A]]:
        return [*super().layers(), self.post_mixer_norm, self.post_mlp_norm]

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, A | None]:
        mixer_norm, mixer, mlp_norm, mlp, post_mixer_norm, post_mlp_norm = params
        x, residual = self.mixer_norm.add(mixer_norm, x, residual)
        x = self.post_mixer_norm(post_mixer_norm, self.mixer(mixer, x, context))
        x, residual = self.mlp_norm.add(mlp_norm, x, residual)
        return self.post_mlp_norm(post_mlp_norm, self.mlp(mlp, x)), residual


@dataclass(kw_only=True)
class HalfBlock(BaseBlock[A]):
    """A norm and then either a mixer or an MLP, as Nemotron-H's block is."""

    norm: Norm[A]
    layer: Mixer[A] | FeedForward[A]

    def layers(self) -> list[Layer[A]]:
        return [self.norm, self.layer]

    def __call__(
        self, params: Tree, x: A, residual: A | None, context: ForwardContext[A]
    ) -> tuple[A, A]:
        norm, layer = params
        x, residual = self.norm.add(norm, x, residual)
        if isinstance(self.layer, Mixer):
            return self.layer(layer, x, context), residual
        return self.layer(layer, x), residual
