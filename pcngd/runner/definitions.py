"""The tables of CodeBlocks.py, as the runner reads them, and the files that add to them."""

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

from pcngd.algorithms import Algorithm
from pcngd.algorithms.per_class import Rule
from pcngd.config.entries import chosen_entry
from pcngd.config.options import spelling
from pcngd.config.parser import described
from pcngd.data.samplers import Sampler
from pcngd.errors import BadInput, choose
from pcngd.scores import BUILT_IN_SCORES
from pcngd.store.names import digest


@dataclass(frozen=True)
class Definitions:
    nets: Mapping[str, Any]
    net_families: Mapping[str, Any]  # by an example of their names, such as MLP:200x200
    rules: Mapping[str, Any]
    datasets: Mapping[str, Any]
    measures: Mapping[str, Callable[[Any], Any]]
    losses: Mapping[str, Any]
    optimizers: Mapping[str, Any]
    schedules: Mapping[str, Any]
    scores: Mapping[str, Any]

    def network(self, given: str) -> tuple[str, Any]:
        """Its name as run folders spell it, and what builds it from a NetSpec."""
        prefix, colon, rest = given.strip().partition(":")
        for example, family in self.net_families.items():
            family_name = example.partition(":")[0]
            if colon and prefix.lower() == family_name.lower() and given not in self.nets:
                return f"{family_name}:{family.checked_name(rest.strip().lower())}", family
        try:
            name = choose(given, [*self.nets, *self.net_families], "Architecture")
        except BadInput as error:
            raise BadInput(f"{error} For one of your own, give --define FILE, or fill CodeBlocks.NETS first.") from None
        return name, self.nets[name]

    def algorithm(self, given: str, role: str) -> Algorithm:
        """A copy of the table's object, or a new one of its class. Any role but `algorithm` takes a per-class rule."""
        names = [name for name in self.rules if role == "algorithm" or isinstance(self._prototype(name), Rule)]
        name = choose(given, names, spelling(role).lstrip("-"))
        prototype = self._prototype(name)
        if isinstance(prototype, Rule):
            _check_rule(prototype, name)
        return prototype.replaced(name=name)

    def algorithms(self) -> dict[str, Algorithm]:
        return {name: self._prototype(name) for name in self.rules}

    def users_scores(self) -> dict[str, Any]:
        return {name: score for name, score in self.scores.items() if score is not BUILT_IN_SCORES.get(name)}

    def listing(self) -> str:
        lines = [f"Dataset: {' '.join(self.datasets)}", f"Architecture: {' '.join([*self.nets, *self.net_families])}"]
        algorithms = self.algorithms()
        for kind in dict.fromkeys(algorithm.kind for algorithm in algorithms.values()):
            names = [name for name, algorithm in algorithms.items() if algorithm.kind == kind]
            lines.append(f"Algorithm, on {kind}: {' '.join(names)}")
        for flag, table in (("--loss", self.losses), ("--optimizer", self.optimizers), ("--schedule", self.schedules)):
            lines.append(f"{flag}: {' '.join(_with_options(name, table, flag) for name in table)}")
        lines.append(f"Scores: {' '.join(self.scores)}")
        lines.append(f"Measures of your own: {' '.join(self.measures) or 'none'}")
        for name, algorithm in algorithms.items():
            if algorithm.declared():
                lines.append(f"\nOptions of {name}:")
                lines += [f"  {spelling(key)}  {described(option)}" for key, option in algorithm.declared().items()]
        return "\n".join(lines)

    def _prototype(self, name: str) -> Algorithm:
        prototype = self.rules[name]
        if isinstance(prototype, type) and issubclass(prototype, Algorithm):
            prototype = prototype()
        if not isinstance(prototype, Algorithm):
            raise BadInput(f"RULES[{name!r}] is no algorithm; give a CodeBlocks.Rule(…), or a subclass of Rule.")
        for key, declared in prototype.declared().items():  # a subclass's __init__ need not have set them
            vars(prototype).setdefault(key, declared.default)
        return prototype


def _check_rule(rule: Rule, name: str) -> None:
    if not isinstance(getattr(rule, "batches", None), Sampler):
        raise BadInput(f"RULES[{name!r}] needs batches, such as CodeBlocks.oversampled or CodeBlocks.proportional.")
    if rule.only_weighs() and rule.weights == MethodType(Rule.weights, rule):
        raise BadInput(f"RULES[{name!r}] has no step; give it weights=, or a method `weights` or `direction`.")


def _with_options(name: str, table: Mapping[str, Any], flag: str) -> str:
    options = ",".join(f"{key}={value}" for key, value in chosen_entry(name, table, flag).options.items())
    return f"{name}:{options}".removesuffix(":")


_done: dict[Path, bytes] = {}


def run_definitions(paths: Iterable[str]) -> None:
    """Each file runs once, and again if it has changed. As a script can, it may import the modules beside it."""
    for path in map(Path, paths):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {path} ({error.strerror}); give --define a Python file.") from None
        if _done.get(path.resolve()) != content:
            _run_file(path, content)
            _done[path.resolve()] = content


def _run_file(path: Path, content: bytes) -> None:
    file = str(path.resolve())
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))
    # As a module, so that pickle finds the classes that it defines.
    module = ModuleType(_module_name(path))
    module.__file__ = file
    sys.modules[module.__name__] = module
    try:
        exec(compile(content, file, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise BadInput(f"{where}: {type(error).__name__}: {error}. Mend the file, and run this again.") from None


def _module_name(path: Path) -> str:
    """The file's own name, unless an import of that name means something else."""
    name = path.stem.replace(".", "_")
    if name in sys.modules:
        taken_by = getattr(sys.modules[name], "__file__", None)
    else:
        taken_by = getattr(find_spec(name), "origin", path)
    if taken_by and Path(taken_by).resolve() == path.resolve():
        return name
    return f"{name}_{digest(str(path.resolve()))}"
