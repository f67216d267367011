"""A job's layers, checked against the data's shape."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.augmentation import augment
from mesh.kernels.basic.batches import gather
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch
from mesh.views.engine.parameters import Parameter, Parameters, names_under, undecayed_names
from mesh.views.engine.plan import Plan
from mesh.views.engine.tape import Tape, Value
from mesh.views.layers.base import Site
from mesh.views.model.blueprint import INPUT, expand
from mesh.views.spec.features import Features
from mesh.views.spec.job import Augmentation, ModelSpec


class Model:
    def __init__(
        self,
        spec: ModelSpec,
        features: Features,
        no_decay: Sequence[str] = (),
        precision: str = "fp32",
        augmentations: Sequence[Augmentation] = (),
    ) -> None:
        self._augmentations = augmentations
        self.features, self.placed, self._precision = features, expand(spec.layers), precision
        self.layers = [placed.layer for placed in self.placed]
        if features.vocabulary and self.placed[0].type != "embedding":
            raise BadValue("the inputs are token ids, so model.layers must start with an embedding")
        shapes, shape = {INPUT: features.shape}, features.shape
        declared: list[Parameter] = []
        for index, (layer, _, where, source) in enumerate(self.placed):
            if features.vocabulary and index and source == INPUT:
                raise BadValue(f"{where}: the input is token ids, which only the first layer can take")
            shape = shapes[source] if source else shape
            following = next((other for other in self.layers[index + 1 :] if not other.is_transparent), None)
            is_rectified = following is not None and following.is_rectifier
            site = Site(layer.name, shape, shapes, is_rectified, 0 if index else features.vocabulary)
            try:
                shapes[layer.name] = shape = layer.fit(site)
            except BadValue as error:
                raise BadValue(f"{where}: {error}") from error
            declared += site.parameters
        self.output_shape, self.outputs = shape, math.prod(shape)
        #: The floats in all layers' outputs, for one example.
        self.activations = sum(map(math.prod, shapes.values()))
        axes = {parameter.name: len(parameter.shape) for parameter in declared}
        frozen = names_under(spec.freeze, list(axes), "model.freeze")
        self.parameters = Parameters(declared, frozen, undecayed_names(no_decay, axes))

    def tape(
        self, plan: Plan, weights: Tensor, batch: Batch, training: bool, wrt: Collection[str] = ()
    ) -> Tape:
        return Tape(plan, self.parameters, weights, batch, training, wrt, self._precision)

    def gather(self, tape: Tape, data: Tensor) -> Tensor:
        """The scaled examples of `data` that the batch's cursor names. In training, they are augmented."""
        features, plan = self.features, tape.plan
        x = plan.buffer(tape.examples, *features.shape)

        def by_feature(values: tuple[float, ...]) -> Tensor:
            array = np.broadcast_to(np.array(values, np.float32), features.shape)
            return plan.arena.constant(
                (features.shape, values), lambda backend: backend.upload(array.flatten())
            )

        plan.add(gather(data, tape.batch.cursor, x, by_feature(features.shift), by_feature(features.scale)))
        for stream, step in enumerate(self._augmentations if tape.training else ()):
            source, x = x, plan.buffer(*x.shape)
            plan.add(augment(source, tape.batch.cursor, x, *x.shape, stream, step.pad))
        return x

    def forward(self, tape: Tape, x: Tensor, until: int | None = None) -> Value:
        """Through the layers before that index, or through all."""
        value = tape.outputs[INPUT] = tape.source("x", x)
        for layer, _, _, source in self.placed[:until]:
            value = tape.outputs[layer.name] = layer.forward(tape, tape.outputs[source] if source else value)
        return value
