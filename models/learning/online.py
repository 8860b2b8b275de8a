"""Training that never ends: a constant learning rate, and an average of the recent weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from eyrie.models.device import DeviceConfig
from eyrie.models.target import Target
from eyrie.models.training.features import Example
from eyrie.models.training.init import DraftInit
from eyrie.models.training.model import DraftModel
from eyrie.models.training.optimizer import DraftOptimizer
from eyrie.models.training.recipe import Recipe

_WARMUP_UPDATES = 10
_AVERAGED_UPDATES = 24  # the average gives what a decay of the learning rate would


class OnlineTrainer:
    def __init__(
        self, target: Target, init: DraftInit, device_config: DeviceConfig, recipe: Recipe
    ) -> None:
        self._target, self._init = target, init
        self._device_config, self._recipe = device_config, recipe
        self._model = self._build({})
        self._optimizer = DraftOptimizer(self._model, recipe)
        self._average = {name: t.clone() for name, t in self._model.trainable.items()}
        self.num_updates = 0

    @property
    def vocabulary(self) -> Tensor:
        return self._init.vocabulary

    def update(self, examples: Sequence[Example]) -> None:
        self.num_updates += 1
        learning_rate = self._recipe.learning_rate * min(1, self.num_updates / _WARMUP_UPDATES)
        self._optimizer.update(self._optimizer.pack(examples), learning_rate)
        num_averaged = min(1 + self.num_updates / 8, _AVERAGED_UPDATES)
        for name, tensor in self._model.trainable.items():
            self._average[name].lerp_(tensor, 1 / num_averaged)

    def set_vocabulary(self, vocabulary: Tensor) -> None:
        """The head is the target's and is frozen, so the trained weights suit any vocabulary."""
        if vocabulary.equal(self.vocabulary):
            return
        self._init = self._init.with_vocabulary(vocabulary, self._target)
        self._model, before = self._build(self._model.trainable), self._optimizer
        self._optimizer = DraftOptimizer(self._model, self._recipe)
        for new, old in zip(self._optimizer.optimizers, before.optimizers, strict=True):
            new.load_state_dict(old.state_dict())

    def make_candidate(self) -> DraftModel:
        """The averaged weights, rounded as they would be served."""
        return self._build({name: tensor.bfloat16() for name, tensor in self._average.items()})

    def _build(self, trained: Mapping[str, Tensor]) -> DraftModel:
        init = replace(self._init, tensors={**self._init.tensors, **trained})
        return DraftModel(self._target, init, self._device_config, self._recipe.seed)
