"""The four registries, as the runner reads them, and the files that add to them."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

from pcngd.algorithms import Algorithm
from pcngd.algorithms.per_class import Rule
from pcngd.config.options import spelling
from pcngd.config.parser import described
from pcngd.data.samplers import Sampler
from pcngd.errors import BadInput, choose


@dataclass(frozen=True)
class Definitions:
    nets: Mapping[str, Any]
    net_families: Mapping[str, Any]  # by an example of their names, such as MLP:200x200
    rules: Mapping[str, Any]
    datasets: Mapping[str, Any]
    measures: Mapping[str, Callable[[Any], Any]]

    def network(self, given: str) -> tuple[str, Any]:
        """Its name as run folders spell it, and what builds it from a NetSpec."""
        prefix, colon, rest = given.strip().partition(":")
        for example, family in self.net_families.items():
            own_prefix = example.partition(":")[0]
            if colon and prefix.lower() == own_prefix.lower() and given not in self.nets:
                return f"{own_prefix}:{family.checked_name(rest.strip().lower())}", family
        try:
            name = choose(given, [*self.nets, *self.net_families], "Architecture")
        except BadInput as error:
            raise BadInput(f"{error} For one of your own, give --define FILE, or fill CodeBlocks.NETS first.") from None
        return name, self.nets[name]

    def algorithm(self, given: str, role: str) -> Algorithm:
        """The registry's own object, or a new one of its class."""
        names = [name for name in self.rules if role == "algorithm" or isinstance(self._prototype(name), Rule)]
        name = choose(given, names, spelling(role).lstrip("-"))
        prototype = self._prototype(name)
        if isinstance(prototype, Rule) and not isinstance(getattr(prototype, "batches", None), Sampler):
            raise BadInput(f"RULES[{name!r}] needs batches, such as CodeBlocks.oversampled or CodeBlocks.proportional.")
        if (
            isinstance(prototype, Rule)
            and prototype.only_weighs()
            and prototype.weights == MethodType(Rule.weights, prototype)
        ):
            raise BadInput(f"RULES[{name!r}] has no step; give it weights=, or a method `weights` or `direction`.")
        return prototype.replaced(name=name)

    def algorithms(self) -> dict[str, Algorithm]:
        return {name: self._prototype(name) for name in self.rules}

    def listing(self) -> str:
        lines = [f"Dataset: {' '.join(self.datasets)}", f"Architecture: {' '.join([*self.nets, *self.net_families])}"]
        algorithms = self.algorithms()
        for kind in dict.fromkeys(algorithm.kind for algorithm in algorithms.values()):
            lines.append(
                f"Algorithm, on {kind}: {' '.join(name for name in algorithms if algorithms[name].kind == kind)}"
            )
        lines.append(f"Measures of your own: {' '.join(self.measures) or 'none'}")
        for name, algorithm in algorithms.items():
            lines += [f"\nOptions of {name}:"] if algorithm.declared() else []
            lines += [f"  {spelling(key)}  {described(one)}" for key, one in algorithm.declared().items()]
        return "\n".join(lines)

    def _prototype(self, name: str) -> Algorithm:
        entry = self.rules[name]
        prototype = entry() if isinstance(entry, type) and issubclass(entry, Algorithm) else entry
        if not isinstance(prototype, Algorithm):
            raise BadInput(f"RULES[{name!r}] is no algorithm; give a CodeBlocks.Rule(…), or a subclass of Rule.")
        for key, declared in prototype.declared().items():  # a subclass's __init__ need not have set them
            vars(prototype).setdefault(key, declared.default)
        return prototype


_done: dict[Path, bytes] = {}


def run_definitions(paths: Iterable[str]) -> None:
    """Each file runs once, and again if it has changed. As a script can, it may import the modules beside it."""
    for path in map(Path, paths):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {path} ({error.strerror}); give --define a Python file.") from None
        if _done.get(path.resolve()) == content:
            continue
        if str(path.resolve().parent) not in sys.path:
            sys.path.append(str(path.resolve().parent))
        try:
            runpy.run_path(str(path), run_name=path.stem)
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f"{path}, line {lines[-1]}" if lines else path
            raise BadInput(f"{where}: {type(error).__name__}: {error}. Mend the file, and run this again.") from None
        _done[path.resolve()] = content
