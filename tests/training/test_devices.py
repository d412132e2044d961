"""Other devices, precisions and numbers of processes give the CPU's result."""

import json

import naive
import pytest
import runs
import torch
from hypothesis import given
from hypothesis import strategies as st

import CodeBlocks
import pcngd
from benchmarks.estimate import Ledger, cells
from pcngd.gradients.microbatches import plan


def trainer_on(device, **params):
    small = {"seed": 0, "classes": "0,1,2", "imbalance": 4, "majority": 24, "BS": 21, "GF": 8}
    return runs.trainer_on(device, **small | params)


def take_steps(trainer, steps):
    before = naive.flat(trainer.parameters)
    for _ in range(steps):
        trainer.update(trainer.direction(trainer.draw_batch()))
    return naive.flat(trainer.parameters) - before


@pytest.mark.parametrize(
    "params",
    [
        *({"algorithm": rule} for rule in runs.RULES),
        {"Architecture": "ResNet18"},
        {"Architecture": "VGG16", "DP": 0.2},
        {"augment": True, "momentum": 0.9, "schedule": "cosine", "loss": "focal"},
        {"engine": "loop"},
    ],
    ids=str,
)
def test_a_step_never_reads_a_value_back(params):
    """Tensors on the meta device have no values, and refuse to mix with the CPU's."""
    assert take_steps(trainer_on("meta", **params), 3 if "algorithm" in params else 1).is_meta


def test_backward_never_reads_a_value_back_when_the_groups_are_on_the_host():
    model = CodeBlocks.ResNet18(CodeBlocks.NetSpec("ResNet18", (3, 32, 32), 10, GF=8)).to("meta")
    inputs, targets = torch.empty(20, 3, 32, 32, device="meta"), torch.empty(20, dtype=torch.long, device="meta")
    assert pcngd.backward(model, inputs, targets, groups=torch.arange(20) % 10).norms.shape == (10,)
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@pytest.mark.parametrize("rule", ["SGD", "PCNGD", "PCNSGD+O", "PCNSGD+R"])
def test_bf16_steps_are_near_the_fp32_ones_and_not_the_same(rule):
    half, full = (take_steps(trainer_on("cpu", algorithm=rule, precision=kind), 1) for kind in ("bf16", "fp32"))
    assert half.dtype == torch.float32 and 1e-4 < naive.relative_error(half, full) < 0.1


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 6))
def test_processes_split_a_batch_evenly_and_share_few_classes(sizes, max_rows, processes):
    plans = [plan(tuple(sizes), max_rows, True, rank, processes) for rank in range(processes)]
    rows = [[row for piece in (*one.together, *one.alone) for row in piece.rows] for one in plans]
    assert sorted(row for mine in rows for row in mine) == list(range(sum(sizes)))
    assert max(map(len, rows)) - min(map(len, rows)) <= 1 and len(plans[0].shared) < processes


def test_three_processes_give_the_result_of_one_under_every_rule_also_when_resumed(tmp_path):
    settings = {"classes": "0,1,2,3", "imbalance": 20, "precision": "fp64", "augment": True, "measure_every": 2}
    cases = [{"algorithm": rule, "BS": 30} for rule in runs.RULES] + [
        {"algorithm": "PCNSGD", "BS": 2, "classes": "0,1"}
    ]
    cases += [{"algorithm": "SGD", "BS": 2}]  # a process without a row
    calls = [
        runs.arguments(tmp_path / f"three{number}", steps=steps, seed=seed, **settings | case)
        for number, case in enumerate(cases)
        for steps, seed in [(2, 5), (4, None)]
    ]
    done = runs.torchrun(tmp_path, 3, runs.WORKER, json.dumps(calls))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Recall at step 4") == len(cases)
    for number, case in enumerate(cases):
        one, three = (
            runs.run(tmp_path / f"one{number}", steps=4, **settings | case),
            runs.only_run(tmp_path / f"three{number}"),
        )
        assert naive.relative_error(runs.weights(three), runs.weights(one)) < 1e-12
        for key in ("test/loss", "grad/norm", "train/recall"):
            assert runs.metrics(three)[-1][key] == pytest.approx(runs.metrics(one)[-1][key], rel=1e-9)


@pytest.mark.cuda
@pytest.mark.parametrize("rule", runs.RULES)
@pytest.mark.parametrize("architecture", ["MultiPerceptron", "CNN", "VGG16", "ResNet18"])
def test_cuda_steps_equal_the_cpus_and_never_wait(architecture, rule):
    params = {"Architecture": architecture, "algorithm": rule, "precision": "fp64", "LR": 1e-3}
    gpu, cpu = trainer_on("cuda:0", **params), trainer_on("cpu", **params)
    assert naive.relative_error(take_steps(gpu, 3).cpu(), take_steps(cpu, 3)) < 1e-8
    torch.cuda.set_sync_debug_mode("error")
    try:
        take_steps(gpu, 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), ({"precision": "bf16"}, 0.05)])
def test_a_whole_cuda_run_is_near_the_cpus(tmp_path, options, tolerance):
    settings = {"Architecture": "CNN", "LR": 0.01}
    runs.run(tmp_path / "gpu", device="cuda", steps=3, **settings, **options)
    gpu = runs.run(tmp_path / "gpu", device="cuda", steps=6, **settings, **options)
    assert (
        naive.relative_error(runs.weights(gpu), runs.weights(runs.run(tmp_path / "cpu", steps=6, **settings)))
        < tolerance
    )


@pytest.mark.cuda
@pytest.mark.parametrize("num_groups", [None, 10])
def test_backward_on_cuda_equals_autograd(num_groups):
    model = CodeBlocks.ResNet18(CodeBlocks.NetSpec("ResNet18", (3, 32, 32), 10, GF=8)).double().cuda()
    inputs, targets = torch.randn(30, 3, 32, 32).double().cuda(), torch.randint(10, (30,)).cuda()
    pcngd.backward(model, inputs, targets, num_groups=num_groups)
    expected = naive.normalised_sum(naive.group_gradients(model, inputs, targets).values())
    assert naive.relative_error(naive.flat_grad(model), expected) < 1e-9


def test_a_normalised_step_launches_at_most_six_times_the_operations_of_a_plain_one():
    launches = []
    for rule in ("SGD", "PCNSGD"):
        trainer = trainer_on("meta", Architecture="ResNet18", algorithm=rule)
        with Ledger() as ledger:
            trainer.direction(trainer.draw_batch())
        launches.append(ledger.launches)
    assert launches[0] < launches[1] <= 6 * launches[0]


@pytest.mark.parametrize("classes", [2, 20, 64])
def test_a_transformer_in_bf16_is_estimated_under_two_plain_steps_and_little_more_memory(classes):
    def build(classes):
        block = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
        layers = [torch.nn.Embedding(100, 1024), torch.nn.TransformerEncoder(block, 2, enable_nested_tensor=False)]
        return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d((1, classes)), torch.nn.Flatten())

    time, memory, _ = (float(cell.strip("*")) for cell in cells(build, classes, (64, 128)))
    assert 1 < time <= 2 and memory <= 1.5
