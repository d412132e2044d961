"""A small stand-in for the hub serves most of these tests, so they need timm but no connection."""

import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import CodeBlocks
import MainBlock
from pcngd.data.prepare import Data
from pcngd.data.source import ELSEWHERE, Examples
from pcngd.errors import BadInput
from pcngd.gradients.engine import forward
from pcngd.gradients.gradient import cross_entropy
from pcngd.gradients.groups import consecutive_groups
from pcngd.machine import Machine
from pcngd.networks.pretrained import Backbone, with_features

timm = pytest.importorskip("timm", reason="pretrained networks need the optional timm")
pytestmark = pytest.mark.usefixtures("own_cache")
NAME = "test_resnet.r160_in1k"
create_model = timm.create_model


def published():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        network = create_model(NAME, num_classes=0, zero_init_last=False)
        network(torch.randn(8, 3, 32, 32))  # moves BatchNorm's statistics off their defaults
    return network.eval()


def offline(name, pretrained, **options):
    if pretrained:
        raise ConnectionError("no route to the hub")
    return create_model(name, **options)


@pytest.fixture
def hub(monkeypatch):
    def serve(name, pretrained, **options):
        return published() if pretrained else create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", serve)


@pytest.fixture
def grey(tmp_path):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (12, 32, 32), np.uint8), np.arange(12) // 8
    np.savez(tmp_path / "grey.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    return tmp_path / "grey.npz"


def train(data, results, options):
    arguments = f"1 {results} Arrays timm:{NAME} {data} 0.05 4 0 0 --seed 1 --wandb off --measurements 0 {options}"
    assert MainBlock.main(arguments.split()) == 0
    return CodeBlocks.load_net(next(results.rglob("Sample1")))


@pytest.mark.parametrize("options", ["--freeze", "--freeze --augment", "--image-size 48"])
def test_the_measured_loss_is_timms_on_grey_images_with_its_own_statistics(hub, grey, tmp_path, options):
    net, network = train(grey, tmp_path / "runs", f"--steps 0 {options}"), published()
    pixels = torch.from_numpy(np.load(grey)["x_train"])[:, None].repeat(1, 3, 1, 1) / 255
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    inputs = F.interpolate((pixels - mean) / std, 48 if "48" in options else 32, mode="bilinear")
    losses = F.cross_entropy(net.layers(network(inputs)), torch.arange(12) // 8, reduction="none").detach().numpy()
    assert net.curve("train/loss")[0] == pytest.approx([losses[:8].mean(), losses[8:].mean()], rel=1e-5)


@pytest.mark.parametrize("frozen", [True, False])
def test_batch_norm_statistics_never_move_and_weights_move_unless_frozen(hub, grey, tmp_path, frozen):
    before = published()
    after = train(grey, tmp_path / "runs", "--steps 2" + " --freeze" * frozen).backbone.network
    assert all(map(torch.equal, before.buffers(), after.buffers()))
    assert all(map(torch.equal, before.parameters(), after.parameters())) == frozen


@pytest.mark.parametrize("options", ["--freeze", ""])
def test_resuming_and_loading_need_no_download(hub, grey, tmp_path, monkeypatch, options):
    unbroken = train(grey, tmp_path / "unbroken", f"--steps 3 {options}")
    train(grey, tmp_path / "resumed", f"--steps 1 {options}")
    monkeypatch.setattr(timm, "create_model", offline)
    resumed = train(grey, tmp_path / "resumed", f"--steps 3 {options}")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_resnet18_is_wholly_on_the_fast_path_in_training_mode():
    net = CodeBlocks.Pretrained(CodeBlocks.NetSpec("timm:resnet18.a1_in1k", (3, 32, 32), 2)).train()
    groups = consecutive_groups((2, 2), torch.device("cpu"))
    done = forward(
        net, torch.randn(4, 3, 32, 32), torch.tensor([0, 0, 1, 1]), cross_entropy, groups, [*net.parameters()]
    )
    assert done.slowdown is None


def test_the_published_weights_are_the_ones_trained_from(tmp_path):
    try:
        expected = create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    except Exception as error:
        pytest.skip(f"the weights of resnet18.a1_in1k cannot be downloaded here: {type(error).__name__}")
    params = {"FolderName": tmp_path, "Architecture": "TIMM:ResNet18.a1_in1k", "classes": "0,1"}
    network = CodeBlocks.Bricks(params).model.backbone.network
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"Architecture": f"timm:{NAME}"}, "cannot get the weights .*no route to the hub"),
        ({"Architecture": "timm:resnet18.a1_in1kk"}, r"Did you mean timm:resnet18\.a1_in1k\?"),
        ({"Architecture": "timm:test_vit.r160_in1k", "image_size": 24}, "give --image-size 160"),
    ],
)
def test_a_network_that_cannot_be_had_is_refused(monkeypatch, tmp_path, params, message):
    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(BadInput, match=message):
        CodeBlocks.Bricks({"FolderName": tmp_path, **params})


def test_without_timm_the_refusal_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(BadInput, match="pip install timm"):
        CodeBlocks.Bricks({"FolderName": tmp_path, "Architecture": f"timm:{NAME}"})


def test_a_network_that_caches_attention_biases_uses_its_present_ones():
    name, images = "tiny_vit_5m_224.in1k", torch.randn(1, 3, 64, 64)
    backbone, expected = Backbone(f"timm:{name}", (3, 64, 64), None), create_model(name, num_classes=0).eval()
    with torch.no_grad():
        for key, parameter in expected.named_parameters():
            if key.endswith("attention_biases"):
                parameter.normal_(std=3)
        backbone.network.load_state_dict(expected.state_dict())
        torch.testing.assert_close(backbone(images), expected(images))


def test_a_frozen_backbone_takes_only_the_images_that_this_process_holds(hub):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), np.uint8)
    backbone, machine = Backbone(f"timm:{NAME}", (3, 32, 32), None).eval(), Machine(torch.device("cpu"))

    def features(rows):
        data = Data(["a"], [3], (3, 32, 32), {"train": Examples(pixels, np.array(rows), np.zeros(3, int))}, {}, "")
        return with_features(data, backbone, machine).splits["train"]

    some, whole = features([2, ELSEWHERE, 0]), features([0, 1, 2])
    assert some.rows.tolist() == [0, ELSEWHERE, 1] and np.array_equal(some.inputs, whole.inputs[[2, 0]])
