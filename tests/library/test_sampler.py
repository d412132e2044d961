"""`pcngd.ClassBatchSampler`."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pcngd

LABELS = [0] * 90 + [1] * 24 + [2] * 6


@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_feeds_a_data_loader(workers):
    labels = torch.tensor([5] * 10 + [7] * 90)[torch.randperm(100)]
    dataset = TensorDataset(torch.arange(100), labels)
    loader = DataLoader(dataset, batch_sampler=pcngd.ClassBatchSampler(labels, 20), num_workers=workers)
    epochs = [list(loader), list(loader)]
    assert len(loader) == 5 and all(Counter(y.tolist()) == {7: 18, 5: 2} for _, y in epochs[0])
    first, second = (torch.cat([rows for rows, _ in epoch]).tolist() for epoch in epochs)
    assert sorted(first) == list(range(100)) and first != second


def test_the_sampler_oversamples_text_labels_and_follows_torchs_seed():
    labels = ["rare"] * 3 + ["usual"] * 40
    sampler, epochs = pcngd.ClassBatchSampler(labels, 10, oversample=True), []
    for _ in range(2):
        torch.manual_seed(1)
        epochs.append(list(sampler))
    assert epochs[0] == epochs[1] and len(epochs[0]) == 8
    assert all(Counter(labels[row] for row in batch) == {"rare": 5, "usual": 5} for batch in epochs[0])


@pytest.mark.parametrize("processes", [2, 4])
def test_processes_share_each_step_whatever_their_random_states(processes):
    samplers = [
        pcngd.ClassBatchSampler(LABELS, 20 // processes, num_replicas=processes, rank=rank) for rank in range(processes)
    ]
    epochs = []
    for _ in range(2):
        parts = [(torch.seed(), list(sampler))[1] for sampler in samplers]
        assert {len(batch) for part in parts for batch in part} == {20 // processes}
        steps = np.concatenate(parts, axis=1)
        assert sorted(steps.ravel()) == list(range(120))
        assert all(Counter(LABELS[row] for row in step) == {0: 15, 1: 4, 2: 1} for step in steps)
        epochs.append(steps.tolist())
    assert epochs[0] != epochs[1]


def test_no_process_gets_an_empty_batch():
    parts = [list(pcngd.ClassBatchSampler([0] * 5, 1, num_replicas=4, rank=rank)) for rank in range(4)]
    assert [[len(batch) for batch in part] for part in parts] == [[1, 1]] * 4
    assert set(np.ravel(parts)) == set(range(5))


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"num_replicas": 2, "rank": 1}])
def test_the_epoch_fixes_the_order(options):
    def order(epoch):
        sampler = pcngd.ClassBatchSampler(LABELS, 20, **options)
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler)
        return list(sampler)

    assert order(4) == order(4) != order(5)


def test_another_seed_gives_another_order():
    assert list(pcngd.ClassBatchSampler(LABELS, 20, seed=1)) != list(pcngd.ClassBatchSampler(LABELS, 20, seed=2))


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([0, -100, 1, -100, 0, 1]),
        [0.0, float("nan"), 1.0, -100.0, 0.0, 1.0],
        ["nan", float("nan"), "b", float("nan"), "nan", "b"],
        np.array(["a", None, "b", np.nan, "a", "b"], dtype=object),
    ],
)
def test_a_missing_label_is_no_class(labels):
    with pytest.warns(UserWarning, match="2 of 6 labels are missing or -100"):
        sampler = pcngd.ClassBatchSampler(labels, 4, oversample=True)
    assert [sorted(batch) for batch in sampler] == [[0, 2, 4, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [-100, -100]}, "no class"),
        ({"labels": [[0, 1]]}, "one class for each example"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1"),
        ({"num_replicas": 2}, "go together"),
        ({"rank": 1}, "go together"),
        ({"num_replicas": 2, "rank": 2}, "below num_replicas"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pcngd.ClassBatchSampler(**{"labels": LABELS, "batch_size": 20} | change)


@pytest.mark.parametrize(("oversample", "size", "grown", "enough"), [(False, 4, 5, 20), (True, 2, 3, 3)])
def test_a_batch_that_grows_to_hold_every_class_says_so(oversample, size, grown, enough, recwarn):
    with pytest.warns(UserWarning, match=f"up to {grown},.*Steps of {enough} or more"):
        assert max(map(len, pcngd.ClassBatchSampler(LABELS, size, oversample))) == grown
    assert max(map(len, pcngd.ClassBatchSampler(LABELS, enough, oversample))) == enough
    assert not recwarn
