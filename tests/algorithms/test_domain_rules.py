"""The domain rules against their formulas, written out the slow way in fp64."""

import json
from copy import deepcopy

import numpy as np
import pytest
import runs
import torch
from torch.nn import functional as F

import CodeBlocks
import MainBlock
from pcngd.data.prepare import prepare
from pcngd.training.state import AlgorithmState

SIZES = {"a": 36, "b": 18, "c": 60, "far": 20, "near": 12}
NUMBERS = {name: number for number, name in enumerate(SIZES)}
# So that a few steps pass through every phase.
EARLY = {"irm_warmup": 2, "vrex_warmup": 2, "dann_ramp": 4, "dro_rate": 0.5}
RULES = [name for name, entry in CodeBlocks.definitions().algorithms().items() if entry.kind == "domains"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """An input's first number is its domain's. Domain b has no class 2."""
    path, rng = tmp_path_factory.mktemp("domains") / "domains.npz", np.random.default_rng(0)
    domain = np.repeat(list(SIZES), list(SIZES.values()))
    y = np.where(domain == "b", np.arange(len(domain)) % 2, np.arange(len(domain)) % 3)
    x = np.c_[[NUMBERS[name] for name in domain], rng.normal(size=(len(y), 3)) + np.eye(3)[y]]
    splits = {"train": domain < "d", "test": domain > "d"}
    arrays = {"x": x, "y": y, "domain": domain}
    np.savez(path, **{f"{key}_{split}": arrays[key][rows] for key in arrays for split, rows in splits.items()})
    return {"Dataset": "Arrays", "DataFolder": str(path), "Architecture": "MLP:6x5", "BS": 18, "precision": "fp64"}


def trainer_of(data, device="cpu", processes=1, **params):
    return runs.trainer_on(device, processes, **{"seed": 3, "train_domains": "b,c,a", **data, **params})


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient(value, parameters):
    return flat(torch.autograd.grad(value, list(parameters), retain_graph=True))


def by_domain(batch, names="bca"):
    """Found from the inputs themselves, not from the batch's own account."""
    return [(batch.inputs[rows], batch.targets[rows]) for rows in (batch.inputs[:, 0] == NUMBERS[n] for n in names)]


def risks(net, batch):
    return [F.cross_entropy(net(x), y) for x, y in by_domain(batch)]


def slope(net, x, y):
    """∂R(w·logits)/∂w at w = 1, in closed form."""
    logits = net(x)
    return ((logits.softmax(1) - F.one_hot(y, 3)) * logits).sum(1).mean()


def assert_descends(trainer, batch, value, expected=None, scale=1):
    """Compares the objective and the direction, and takes the step."""
    state = AlgorithmState(trainer.objective, trainer.parameters)
    before = state.saved()
    assert trainer.objective.value(batch, trainer.step).item() == pytest.approx(value.item(), rel=1e-12)
    state.restore(before)
    expected = scale * gradient(value, trainer.parameters) if expected is None else expected
    direction = trainer.direction(batch)
    torch.testing.assert_close(direction.flat(trainer.optimiser.parameters), expected, rtol=1e-10, atol=1e-13)
    trainer.update(direction)


@pytest.mark.parametrize("whole_set", [False, True])
def test_erm_weighs_the_domains_equally_whatever_their_sizes(data, whole_set):
    trainer = trainer_of(data, algorithm="ERM", whole_set=whole_set)
    batch = trainer.draw_batch()
    assert [len(y) for _, y in by_domain(batch)] == ([15, 50, 30] if whole_set else [6, 6, 6])
    assert_descends(trainer, batch, sum(risks(trainer.model, batch)) / 3)


@pytest.mark.parametrize(("whole_set", "switch"), [(False, "divide"), (True, "divide"), (False, "reset")])
def test_irm_is_its_formula_before_and_after_the_warm_up(data, whole_set, switch):
    trainer = trainer_of(data, algorithm="IRM", whole_set=whole_set, irm_switch=switch, irm_weight=7, BS=15, **EARLY)
    for weight in (1, 1, 7, 7):
        net, batch = trainer.model, trainer.draw_batch()
        penalties = [
            slope(net, x, y) ** 2 if whole_set else slope(net, x[::2], y[::2]) * slope(net, x[1::2], y[1::2])
            for x, y in by_domain(batch)
        ]
        value = (sum(risks(net, batch)) + weight * sum(penalties)) / 3
        assert_descends(trainer, batch, value, scale=1 / weight if switch == "divide" else 1)


def test_dividing_by_lambda_divides_the_l2_term_too(data):
    trainer = trainer_of(data, algorithm="IRM", irm_warmup=0, irm_weight=50, weight_decay=0.3, LR=0.1)
    before, direction = flat(trainer.parameters), trainer.direction(trainer.draw_batch())
    expected = before - 0.1 * (direction.flat(trainer.parameters) + 0.3 / 50 * before)
    trainer.update(direction)
    torch.testing.assert_close(flat(trainer.parameters), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(("switch", "remembered"), [("reset", 1), ("divide", 3)])
def test_adam_starts_anew_after_the_warm_up_only_if_asked(data, switch, remembered):
    trainer = trainer_of(data, algorithm="IRM", optimizer="adam", irm_switch=switch, **EARLY)
    for _ in range(3):
        trainer.update(trainer.direction(trainer.draw_batch()))
    assert trainer.optimiser.state()["state"][0]["step"] == remembered


def test_group_dro_is_its_formula_over_several_steps(data):
    trainer, q = trainer_of(data, algorithm="GroupDRO", **EARLY), torch.ones(3, dtype=torch.float64) / 3
    for _ in range(4):
        batch = trainer.draw_batch()
        losses = torch.stack(risks(trainer.model, batch))
        q = q * torch.exp(0.5 * losses.detach())
        q = q / q.sum()
        assert_descends(trainer, batch, q @ losses)
    torch.testing.assert_close(trainer.objective.measures()["domains/weight"], q)


def test_group_dro_survives_weights_that_would_overflow(data):
    trainer = trainer_of(data, algorithm="GroupDRO", dro_rate=1e6)
    assert trainer.direction(trainer.draw_batch()).flat(trainer.parameters).isfinite().all()


@pytest.mark.parametrize("whole_set", [False, True])
def test_mixup_is_the_loss_on_mixed_inputs_and_labels_from_two_domains(data, whole_set):
    trainer = trainer_of(data, algorithm="Mixup", mixup_alpha=2, whole_set=whole_set)
    batch, value = trainer.draw_batch(), 0
    x, labels = batch.inputs, F.one_hot(batch.targets).double()
    for i, (j, own) in enumerate(zip(*trainer.objective.draw(batch.sizes, 0), strict=True)):
        assert x[i, 0] != x[j, 0]
        logits = trainer.model((own * x[i] + (1 - own) * x[j])[None])[0]
        value -= (own * labels[i] + (1 - own) * labels[j]) @ logits.log_softmax(0) / (x[:, 0] == x[i, 0]).sum() / 3
    assert_descends(trainer, batch, value)


def test_mixup_draws_every_pair_of_domains_and_lambda_from_its_beta(data):
    objective = trainer_of(data, algorithm="Mixup").objective
    partners, own = map(np.array, zip(*(objective.draw((1, 1, 1), step) for step in range(600)), strict=True))
    assert {pair for row in partners for pair in enumerate(row)} == {(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)}
    assert (own.mean(), own.var()) == pytest.approx((0.5, 1 / (4 * (2 * 0.2 + 1))), rel=0.06)


def test_under_dann_the_classifier_descends_its_loss_and_the_features_climb_it(data):
    trainer = trainer_of(data, algorithm="DANN", dann_weight=3, **EARLY)
    net, classifier = trainer.model, trainer.objective.classifier
    start = flat(classifier.parameters())
    for weight in (0, 0.75, 1.5, 2.25, 3, 3):
        batch = trainer.draw_batch()
        guesses = [classifier(net.layers[:-1](x)).log_softmax(1) for x, _ in by_domain(batch)]
        risk, telling = sum(risks(net, batch)) / 3, -sum(guess[:, e].mean() for e, guess in enumerate(guesses)) / 3
        expected = [gradient(risk - weight * telling, net.parameters()), gradient(telling, classifier.parameters())]
        assert_descends(trainer, batch, risk + telling, torch.cat(expected))
    assert not torch.equal(start, flat(classifier.parameters()))


@pytest.mark.parametrize("rule", ["GroupDRO", "DANN", "VREx", "CORAL"])
def test_with_one_training_domain_it_is_erm_and_says_so(data, rule, capsys):
    trainers = [trainer_of(data, algorithm=name, train_domains="c", **EARLY) for name in ("ERM", rule)]
    for trainer in trainers * 3:
        trainer.update(trainer.direction(trainer.draw_batch()))
    torch.testing.assert_close(*(flat(trainer.parameters) for trainer in trainers), rtol=1e-12, atol=0)
    assert f"with one training domain, {rule} is ERM" in capsys.readouterr().err


@pytest.mark.parametrize(("group_by", "groups"), [("class", 3), ("domain", 3), ("class+domain", 8)])
@pytest.mark.parametrize("rule", ["PCNGD", "PCNSGD+O"])
def test_a_normalised_rule_sums_the_unit_gradients_of_the_groups_that_exist(data, rule, group_by, groups):
    trainer = trainer_of(data, algorithm=rule, group_by=group_by, BS=24)
    batch = trainer.draw_batch()
    x, y = batch.fetch(range(sum(batch.sizes)))
    keys = {"class": y, "domain": x[:, 0], "class+domain": 10 * y + x[:, 0]}[group_by]
    parts = [
        gradient(F.cross_entropy(trainer.model(x[keys == key]), y[keys == key]), trainer.parameters)
        for key in keys.unique()
    ]
    assert len(parts) == groups
    torch.testing.assert_close(trainer.direction(batch).flat(trainer.parameters), sum(g / g.norm() for g in parts))


def test_group_names_go_with_their_counts(data):
    config = trainer_of(data, group_by="class+domain").own_config()
    train = prepare(runs.data_options(data)).splits["train"]
    written = dict(zip(config["group_names"], config["group_counts"], strict=True))
    assert written["2 in c"] + written["2 in a"] == (train.labels == 2).sum()
    assert "2 in b" not in written and written["0 in b"] + written["1 in b"] == 15


@pytest.mark.parametrize(
    "params",
    [
        *({"algorithm": rule} for rule in RULES),
        {"algorithm": "IRM", "irm_switch": "reset"},
        {"algorithm": "PCNSGD+R", "group_by": "class+domain", "refresh": 2},
    ],
    ids=str,
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(data, tmp_path, params):
    params = data | EARLY | params | {"optimizer": "adam", "weight_decay": 0.01, "DP": 0.2, "precision": "fp32"}
    params |= {"measure_every": 1, "gradient_sample": 0, "BS": 60}
    unbroken = runs.run(tmp_path / "unbroken", steps=5, **params)
    for steps in (1, 3, 5):
        resumed = runs.run(tmp_path / "resumed", steps=steps, **params)
    assert torch.equal(runs.weights(resumed), runs.weights(unbroken))
    assert runs.metrics(resumed) == runs.metrics(unbroken)


@pytest.mark.parametrize("rule", ["ERM", "PCNSGD+O"])
def test_accuracy_by_domain_is_in_the_order_of_the_options(data, tmp_path, rule):
    folder = runs.run(tmp_path, algorithm=rule, steps=20, train_domains="c,a", test_domains="near,1,FAR", **data)
    config, last, net = runs.config(folder), runs.metrics(folder)[-1], CodeBlocks.load_net(folder)
    assert (config["train_domain_names"], config["test_domain_names"]) == (["c", "a"], ["near", "b", "far"])
    splits = prepare(runs.data_options(data | {"train_domains": "c,a", "test_domains": "near,b,far"})).splits
    for split, examples in splits.items():
        x = torch.from_numpy(examples.inputs[examples.rows])
        right = (net(x).argmax(1).numpy() == examples.labels).astype(float)
        names = config["test_domain_names" if split == "test" else "train_domain_names"]
        assert last[f"{split}/domain_accuracy"] == [right[x[:, 0] == NUMBERS[name]].mean() for name in names]


@pytest.mark.parametrize("params", [*({"algorithm": rule} for rule in RULES), {"group_by": "class+domain"}], ids=str)
def test_a_step_never_reads_a_value_back_and_works_in_bf16(data, params):
    for device, precision in (("meta", "fp32"), ("cpu", "bf16")):
        trainer = trainer_of(data, device, precision=precision, **params, **EARLY)
        for _ in range(3):
            trainer.update(trainer.direction(trainer.draw_batch()))
        assert trainer.parameters[0].is_meta or (trainer.weights_are_finite() and not trainer.first_bad_step())


def test_another_rules_option_changes_nothing_and_says_so(data, tmp_path, capsys):
    plain = runs.run(tmp_path / "plain", algorithm="ERM", steps=3, **data)
    swept = runs.run(tmp_path / "swept", algorithm="ERM", steps=3, irm_weight=5, group_by="domain", **data)
    assert torch.equal(runs.weights(plain), runs.weights(swept))
    assert "--irm-weight is for IRM, and changes nothing in this run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"algorithm": "IRM", "BS": 5}, "use BS=6 or more"),
        ({"algorithm": "CORAL", "BS": 5}, "use BS=6 or more"),
        ({"algorithm": "CORAL", "Architecture": "Linear"}, "use a network with a hidden layer"),
        ({"algorithm": "DANN", "Architecture": "Linear"}, "use a network with a hidden layer"),
        ({"algorithm": "ERM", "Dataset": "Digits"}, "ERM needs domains"),
        ({"group_by": "domain", "Dataset": "Digits"}, "--group-by domain needs domains"),
    ],
)
def test_what_cannot_work_is_refused_before_any_folder_is_made(data, tmp_path, capsys, params, message):
    assert MainBlock.main(runs.arguments(tmp_path / "runs", **data | params)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_coral_refuses_a_whole_set_in_which_a_domain_has_no_covariance(data, tmp_path):
    arrays = dict(np.load(data["DataFolder"]))
    arrays["domain_train"][0] = "d"
    np.savez(path := tmp_path / "lonely.npz", **arrays)
    params = data | {"DataFolder": str(path), "algorithm": "CORAL", "whole_set": True}
    with pytest.raises(ValueError, match="domain 'd' has 1 to train on"):
        trainer_of(params, train_domains="a,d")


def test_three_processes_give_the_result_of_one_under_every_objective(data, tmp_path):
    options = {"train_domains": "b,c,a", "steps": 5, "momentum": 0.5, **data, **EARLY}
    cases = [{"algorithm": name} for name in RULES] + [{"algorithm": "IRM", "whole_set": True}]
    calls = [runs.arguments(tmp_path / f"three{number}", **options | case) for number, case in enumerate(cases)]
    done = runs.torchrun(tmp_path, 3, runs.WORKER, json.dumps(calls))
    assert done.returncode == 0, done.stderr
    for number, case in enumerate(cases):
        one, three = runs.run(tmp_path / f"one{number}", **options | case), runs.only_run(tmp_path / f"three{number}")
        torch.testing.assert_close(runs.weights(three), runs.weights(one), rtol=0, atol=1e-11)


def test_vrex_is_its_formula_before_and_after_the_warm_up(data):
    trainer = trainer_of(data, algorithm="VREx", vrex_weight=7, vrex_warmup=2)
    for weight in (1, 1, 7, 7):
        losses = risks(trainer.model, batch := trainer.draw_batch())
        mean = sum(losses) / 3
        assert_descends(
            trainer, batch, mean + weight * sum((loss - mean) ** 2 for loss in losses) / 3, scale=1 / weight
        )


def test_coral_is_its_formula(data):
    trainer = trainer_of(data, algorithm="CORAL", coral_weight=3)
    net, batch = trainer.model, trainer.draw_batch()
    features = [net.layers[:-1](x) for x, _ in by_domain(batch)]
    means = [own.mean(0) for own in features]
    covariances = [(own - own.mean(0)).T @ (own - own.mean(0)) / (len(own) - 1) for own in features]
    pairs = [(0, 1), (0, 2), (1, 2)]
    gaps = [((means[i] - means[j]) ** 2).mean() + ((covariances[i] - covariances[j]) ** 2).mean() for i, j in pairs]
    assert_descends(trainer, batch, sum(risks(net, batch)) / 3 + 3 * sum(gaps) / 3)


def test_irm_on_one_logit_takes_the_steps_of_the_published_recipe(data):
    recipe = {"algorithm": "IRM", "whole_set": True, "optimizer": "adam", "LR": 0.01, "weight_decay": 2 * 0.003}
    recipe |= {"Architecture": "OneLogitMLP:6x5", "classes": "0,1", "irm_weight": 9000, "irm_warmup": 4}
    trainer = trainer_of(data, **recipe)
    net, domains = deepcopy(trainer.model.layers), by_domain(trainer.draw_batch())
    adam = torch.optim.Adam(net.parameters(), 0.01)
    for weight in [1] * 4 + [9000] * 6:
        value = 0.003 * sum(parameter.square().sum() for parameter in net.parameters())
        for x, y in domains:
            z, y = net(x).squeeze(1), y.double()
            value += (F.binary_cross_entropy_with_logits(z, y) + weight * ((z.sigmoid() - y) * z).mean() ** 2) / 3
        adam.zero_grad()
        (value / weight).backward()
        adam.step()
        trainer.update(trainer.direction(trainer.draw_batch()))
    torch.testing.assert_close(flat(trainer.parameters), flat(net.parameters()), rtol=1e-9, atol=0)
