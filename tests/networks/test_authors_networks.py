"""The authors' networks, against their description."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import CodeBlocks


def layers_of(net, kind):
    return [layer for layer in net.modules() if isinstance(layer, kind)]


def test_both_convolutions_of_the_cnn_have_hes_spread():
    net = CodeBlocks.CNN(CodeBlocks.NetSpec("CNN", (3, 32, 32), 10))
    spreads = [float(layer.weight.detach().std()) for layer in layers_of(net, nn.Conv2d | nn.Linear)]
    assert spreads == pytest.approx([math.sqrt(2 / 75), math.sqrt(2 / 400), math.sqrt(2 / (2048 + 10))], rel=0.05)
    assert not any(layer.bias.any() for layer in layers_of(net, nn.Conv2d | nn.Linear))


def test_the_perceptrons_hidden_layers_keep_torchs_biases():
    net = CodeBlocks.MultiPerceptron(CodeBlocks.NetSpec("MultiPerceptron", (64,), 2))
    largest = [float(layer.bias.detach().abs().max()) for layer in layers_of(net, nn.Linear)]
    assert largest == pytest.approx([1 / 8, 1 / math.sqrt(32), 0], rel=0.2)


@torch.no_grad()
def test_resnet18_pools_before_it_normalises_and_has_a_relu_before_each_sum():
    net = CodeBlocks.ResNet18(CodeBlocks.NetSpec("ResNet18", (3, 32, 32), 10, GF=16))
    assert sum(parameter.numel() for parameter in net.parameters()) == 11_181_312 + 513 * 10
    convolutions, norms = iter(layers_of(net, nn.Conv2d)), iter(layers_of(net, nn.GroupNorm))
    images = torch.randn(2, 3, 32, 32)
    maps = next(convolutions)(images)
    maps = next(norms)(F.max_pool2d(maps, 3, 2, 1)).relu()
    for block in range(8):
        body = maps
        for _ in range(2):
            body = next(convolutions)(body)
            body = next(norms)(body).relu()
        if block in (2, 4, 6):
            maps = next(norms)(next(convolutions)(maps))
        maps = (body + maps).relu()
    (head,) = layers_of(net, nn.Linear)
    assert torch.allclose(net(images), head(maps.mean((2, 3))), atol=1e-5)
