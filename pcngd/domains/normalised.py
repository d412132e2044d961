"""The per-class rules on data with domains, where --group-by says what they draw from and normalise."""

from typing import Any

from torch import Tensor

from pcngd.data.loaders import ClassLoader
from pcngd.data.on_device import Split
from pcngd.domains.groups import Regrouped, domain_accuracies, domain_config, training_groups
from pcngd.errors import say
from pcngd.gradients.batch import Batch
from pcngd.training.by_class import ClassTrainer


class PooledTrainer(ClassTrainer):
    """The groups are the classes, over all training domains."""

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | domain_config(self.data)

    def own_measures(self, right: dict[str, Tensor]) -> dict[str, Any]:
        return super().own_measures(right) | domain_accuracies(self.data, right)


class RegroupedTrainer(PooledTrainer):
    """The groups are the domains, or the (class, domain) pairs that have examples."""

    def grouped_examples(self) -> Split:
        groups, self.group_names = training_groups(self.data, by_class_too=self.settings.group_by == "class+domain")
        say(f"--group-by {self.settings.group_by} makes {len(self.group_names)} groups, which take the classes' place.")
        return Regrouped(self.splits["train"], groups)

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {"group_names": self.group_names, "group_counts": self.grouped.counts}

    def next_batch_by_class(self) -> Batch | None:
        return None

    def class_loaders(self) -> list[ClassLoader]:
        return []
