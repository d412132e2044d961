"""Models that other people wrote. A sample always runs; `./RunTests.sh --all-models -k real_models` runs all."""

import warnings

import naive
import pytest
import torch
from torch.nn import functional as F

import pcngd

TARGETS = torch.tensor([2, 0, 1, 0, 2, 0])
SAMPLE = {"test_vit3", "test_convnext2", "test_efficientnet", "squeezenet1_1", "bert", "llama", "gpt2", "phi3", "t5"}

# fmt: off
ANY_SIZE = (
    "test_convnext2 test_convnext3 test_efficientnet test_efficientnet_evos test_byobnet test_resnet test_nfnet "
    "test_mambaout convnext_atto convnextv2_atto convnext_zepto_rms mobilenetv3_small_050 "
    "mobilenetv4_conv_small_035 regnetx_002 ghostnet_050 poolformer_s12 convformer_s18 inception_next_atto "
    "edgenext_xx_small efficientvit_b0 focalnet_tiny_srf pvt_v2_b0 xcit_nano_12_p16_224 mobilevit_xxs fastvit_t8 "
    "starnet_s050 "
).split()
FIXED_SIZE = (
    "test_vit2 test_vit3 test_vit4 pit_ti_224 maxvit_pico_rw_256 mixer_s32_224 resmlp_12_224 gmlp_ti16_224 "
).split()
DEEP = (
    "vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 cait_xxs24_224 "
    "vit_relpos_small_patch16_224 vit_small_patch14_reg4_dinov2 convit_tiny "
).split()
TORCHVISION = (
    "squeezenet1_1 resnet18 mobilenet_v2 shufflenet_v2_x0_5 efficientnet_b0 regnet_y_400mf convnext_tiny swin_t "
    "swin_v2_t "
).split()
TRANSFORMERS = (
    "bert roberta distilbert albert electra deberta-v2 mpnet modernbert gpt2 gpt_neox gptj opt bloom falcon llama "
    "mistral qwen2 qwen3 gemma gemma2 phi phi3 t5 bart "
).split()
# fmt: on
SMALL_SWIN = {"img_size": 64, "depths": (2, 2), "window_size": 4, "embed_dim": 24}
TIMM = {name: {} for name in ANY_SIZE} | {name: {"img_size": 64} for name in FIXED_SIZE}
TIMM |= {name: {"img_size": 64, "depth": 2} for name in DEEP}
TIMM |= {"swin_tiny_patch4_window7_224": SMALL_SWIN, "swinv2_tiny_window8_256": SMALL_SWIN}
TIMM["beit_base_patch16_224"] = {"img_size": 64, "depth": 2, "embed_dim": 48}


def from_timm(name):
    import timm

    return timm.create_model(name, num_classes=3, **TIMM[name]), torch.randn(len(TARGETS), 3, 64, 64).double()


def from_torchvision(name):
    import torchvision

    return torchvision.models.get_model(name, num_classes=3), torch.randn(len(TARGETS), 3, 64, 64).double()


def from_transformers(name):
    import transformers

    config = transformers.AutoConfig.for_model(name, num_labels=3)
    small = dict.fromkeys(["hidden_size", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"], 16)
    small |= dict.fromkeys(["intermediate_size", "ffn_dim", "hidden_dim", "d_ff", "encoder_ffn_dim"], 24)
    small |= dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers", "num_attention_heads"], 2)
    small |= {"num_key_value_heads": 1, "decoder_attention_heads": 2, "rotary_dim": 4, "d_kv": 8, "head_dim": 8}
    small = {key: size for key, size in small.items() if hasattr(config, key) and (name, key) != ("falcon", "head_dim")}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(name, num_labels=3, **small, **tokens)
    lengths = torch.tensor([6, 4, 5, 6, 3, 6])
    mask = torch.arange(6) < lengths[:, None]
    ids = (torch.randint(3, 50, mask.shape) * mask).scatter(1, lengths[:, None] - 1, 2)
    return transformers.AutoModelForSequenceClassification.from_config(config), {
        "input_ids": ids,
        "attention_mask": mask.long(),
    }


def loss(output, targets):
    return F.cross_entropy(getattr(output, "logits", output), targets, reduction="none")


@pytest.mark.parametrize(
    ("build", "name"),
    [
        pytest.param(build, name, id=name, marks=[] if name in SAMPLE else [pytest.mark.all_models])
        for build, names in [(from_timm, TIMM), (from_torchvision, TORCHVISION), (from_transformers, TRANSFORMERS)]
        for name in names
    ],
)
def test_a_published_architecture_gets_the_loops_direction_in_one_pass(build, name):
    model, inputs = build(name)
    model.double().train()
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval()
    with torch.no_grad():
        for parameter in model.parameters():  # zeros and tiny layer scales would hide whole branches
            parameter.add_(0.02 * torch.randn_like(parameter))
    unpack = isinstance(inputs, dict)
    torch.manual_seed(1)
    losses = loss(model(**inputs) if unpack else model(inputs), TARGETS)
    expected = naive.normalised_sum(naive.gradient(losses[number == TARGETS].sum(), model) for number in range(3))
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the gradients of")
        pcngd.backward(model, inputs, TARGETS, loss, unpack=unpack)
    tolerance = 1e-7 if name.startswith("gemma") else 1e-9  # its norms cast their weights to fp32
    assert naive.relative_error(naive.flat_grad(model), expected) < tolerance
