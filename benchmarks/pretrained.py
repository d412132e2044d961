"""The pretrained ResNet-18 that the trainers' benchmark times, and that the fine-tuning trial trains."""

import transformers
from timm.layers.norm_act import freeze_batch_norm_2d
from torch import nn

IMAGE_SIDE = 64


def pretrained_resnet(classes: int) -> nn.Module:
    """With BatchNorm frozen, as is usual for small batches. The first call downloads it."""
    model: nn.Module = transformers.AutoModelForImageClassification.from_pretrained(
        "timm/resnet18.a1_in1k", num_labels=classes, ignore_mismatched_sizes=True
    )
    return freeze_batch_norm_2d(model)
