"""Random crops, flips and mixup, on the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pcngd.gradients.batch import Batch
from pcngd.training.losses import Mixed


def augmented(batch: Batch, kind: str, seed: int) -> Batch:
    """The draws are made for the whole batch, so they do not depend on how it is cut into pieces."""
    draws = torch.rand(sum(batch.sizes), 3, generator=torch.Generator().manual_seed(seed))
    draws = draws.to(batch.numbers.device, non_blocking=True)

    def fetch(rows: range) -> tuple[Tensor, Tensor]:
        images, targets = batch.fetch(rows)
        return crop_and_flip(images, draws[rows.start : rows.stop], "crop" in kind, "flip" in kind), targets

    return replace(batch, fetch=fetch)


def mixed_up(batch: Batch, alpha: float, key: tuple[int, ...]) -> Batch:
    """Mixup (Zhang et al., 2018). The larger share is an example's own, so it stays in its group."""
    rng = np.random.default_rng(list(key))
    size = sum(batch.sizes)
    inputs, targets = batch.fetch(range(size))
    drawn = rng.beta(alpha, alpha)
    partners_share = min(drawn, 1 - drawn)
    partners = torch.from_numpy(rng.permutation(size)).to(targets.device, non_blocking=True)
    blended = inputs[partners].lerp_(inputs, 1 - partners_share)
    both_targets = Mixed(targets, targets[partners], inputs.new_full((size,), partners_share))

    def fetch(rows: range) -> tuple[Tensor, Mixed]:
        return blended[rows.start : rows.stop], Mixed(*(part[rows.start : rows.stop] for part in both_targets))

    return replace(batch, fetch=fetch)


def crop_and_flip(images: Tensor, draws: Tensor, crop: bool, flip: bool) -> Tensor:
    """Shifts by up to an eighth of the side (4 pixels of 32), filling with zeros; mirrors half."""
    count, channels, height, width = images.shape
    reach = max(1, min(height, width) // 8) if crop else 0
    padded = F.pad(images.movedim(1, -1), (0, 0, reach, reach, reach, reach))
    shifts = (draws[:, :2] * (2 * reach + 1)).long()
    examples, rows, columns = (torch.arange(size, device=images.device) for size in (count, height, width))
    if flip:
        columns = torch.where(draws[:, 2:] < 0.5, width - 1 - columns, columns)
    rows = examples[:, None] * padded.shape[1] + shifts[:, :1] + rows
    pixels = rows[:, :, None] * padded.shape[2] + (shifts[:, 1:] + columns)[:, None]
    moved = padded.reshape(-1, channels).index_select(0, pixels.flatten())
    return moved.view(count, height, width, channels).movedim(-1, 1)
