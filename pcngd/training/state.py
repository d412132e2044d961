"""An algorithm's attributes as a checkpoint holds them: tensors and plain values, and nothing that could run code."""

import json
from collections import deque
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pcngd.algorithms import Algorithm
from pcngd.errors import BadInput
from pcngd.gradients.gradient import Gradient

PLAIN = (type(None), bool, int, float, str, bytes)
COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
KIND = "pcngd:kind"  # marks a dict that stands for something else


class AlgorithmState:
    def __init__(self, algorithm: Algorithm, parameters: Sequence[Tensor]) -> None:
        self.algorithm = algorithm
        self.parameters = parameters
        self.places = {id(parameter): place for place, parameter in enumerate(parameters)}

    def saved(self) -> dict[str, Any]:
        """A copy, which later steps do not change."""
        left_out = ("name", "run", *self.algorithm.unsaved, *self.algorithm.declared())
        state = {}
        for name, value in vars(self.algorithm).items():
            is_definition = callable(value) and not isinstance(value, nn.Module)  # a sampler or a formula
            if not is_definition and name not in left_out:
                state[name] = self._encoded(value, name)
        return state

    def restore(self, state: dict[str, Any], forget_others: bool = False) -> None:
        """`forget_others` also takes away the attributes that were made since."""
        if forget_others:
            for name in self.saved().keys() - state.keys():
                delattr(self.algorithm, name)
        for name, value in state.items():
            present = getattr(self.algorithm, name, None)
            if isinstance(present, nn.Module | torch.optim.Optimizer):
                present.load_state_dict(value["state"] if KIND in value else value)
            else:
                setattr(self.algorithm, name, self._decoded(value, name))

    def _encoded(self, value: Any, name: str) -> Any:
        def marked(kind: str, state: Any, **more: Any) -> dict[str, Any]:
            return {KIND: kind, "state": state, **more}

        if isinstance(value, np.ndarray | np.generic):
            return marked("array", torch.from_numpy(np.array(value)))
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, Tensor):
            if id(value) in self.places:
                return marked("parameter", self.places[id(value)])
            if value.device != self.parameters[0].device:
                return marked("on the host", value.detach().clone())
            return value.detach().clone()
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            return marked("module", deepcopy(value.state_dict()))
        if isinstance(value, torch.Generator):
            return marked("torch generator", value.get_state(), device=value.device.type)
        if isinstance(value, np.random.Generator) and isinstance(value.bit_generator, np.random.PCG64):
            return marked("numpy generator", json.dumps(value.bit_generator.state))
        if type(value) in (dict, Gradient):
            pairs = [[self._encoded(key, name), self._encoded(entry, name)] for key, entry in value.items()]
            return marked(type(value).__name__, pairs)
        if type(value) in (list, tuple, set, deque):
            entries = [self._encoded(entry, name) for entry in value]
            return marked(type(value).__name__, entries, maxlen=getattr(value, "maxlen", None))
        raise BadInput(
            f"{self.algorithm.name} keeps a {type(value).__name__} in self.{name}, which a checkpoint cannot hold; "
            f"keep tensors, lists and dicts, or say unsaved = ({name!r},) in its class if it can be made again."
        )

    def _decoded(self, value: Any, name: str) -> Any:
        device = self.parameters[0].device
        if isinstance(value, Tensor):
            return value.to(device)
        if not isinstance(value, dict):
            return value
        kind: Any = value.get(KIND)
        state: Any = value.get("state")
        if kind is None:
            return {key: self._decoded(entry, name) for key, entry in value.items()}
        if kind in ("dict", "Gradient"):
            pairs = ((self._decoded(key, name), self._decoded(entry, name)) for key, entry in state)
            return dict(pairs) if kind == "dict" else Gradient(pairs)
        if kind in ("list", "tuple", "set", "deque"):
            entries = [self._decoded(entry, name) for entry in state]
            return deque(entries, value["maxlen"]) if kind == "deque" else COLLECTIONS[kind](entries)
        if kind == "torch generator":
            return torch.Generator(value["device"]).set_state(state)
        if kind == "numpy generator":
            generator = np.random.default_rng()
            generator.bit_generator.state = json.loads(state)
            return generator
        if kind == "module":
            raise BadInput(f"{self.algorithm.name} must make the module in self.{name} in start(), as an attribute.")
        if kind == "array":
            return state.numpy()[()]
        if kind == "parameter":
            return self.parameters[state]
        return state
