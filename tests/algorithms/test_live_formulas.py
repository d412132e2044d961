"""What stands in CodeBlocks.py is what runs. Each test edits a copy of that file, as a researcher would."""

import sys
from types import ModuleType

import naive
import pytest
import runs
import torch

import CodeBlocks
from pcngd.runner import provenance
from pcngd.store.migrations import RELEASED

SOURCE = (runs.ROOT / "CodeBlocks.py").read_text(encoding="utf-8")
UNIT_NORM = "return 1 / groups.norms.clamp(min=1e-12)"
MEAN = "return torch.ones_like(groups.sizes, dtype=torch.float64) / groups.sizes.sum()"
SMALL = {"Architecture": "Linear", "classes": "0,1,2", "majority": 12, "imbalance": 3, "BS": 12}


@pytest.fixture
def edited(monkeypatch):
    def edit(old, new):
        assert SOURCE.count(old) == 1
        module = ModuleType("CodeBlocks")
        module.__file__ = CodeBlocks.__file__
        monkeypatch.setitem(sys.modules, "CodeBlocks", module)
        exec(compile(SOURCE.replace(old, new), module.__file__, "exec"), vars(module))
        return module

    return edit


def first_step(blocks, **params):
    bricks = blocks.Bricks(SMALL | {"seed": 1, "precision": "fp64"} | params)
    return naive.flat(bricks.direction(bricks.draw_batch()).values())


@pytest.mark.parametrize(
    ("line", "params"),
    [
        *((MEAN, {"algorithm": name}) for name in ("GD", "SGD", "SGD+O", "ShuffledSGD", "BISECTION", "MinibatchSGD")),
        *((UNIT_NORM, {"algorithm": name}) for name in ("PCNGD", "PCNSGD", "PCNSGD+O", "PCNSGD+R", "FedPCN")),
        (UNIT_NORM, {"algorithm": "PCNSGD", "engine": "loop"}),
        (UNIT_NORM, {"algorithm": "MinibatchSGD", "local_rule": "PCNSGD"}),
        ("return unit_norm(groups) / floored", {"algorithm": "PCNSGD+R"}),
        ("return unit_norm(groups) * others.prod(dim=1)", {"algorithm": "PCNSGD+R", "rescale": "product"}),
    ],
)
def test_doubling_a_formula_doubles_the_step(edited, line, params):
    params = params | {"clients": 2}
    doubled = first_step(edited(line, line.replace("return", "return 2 *")), **params)
    assert naive.relative_error(doubled, 2 * first_step(CodeBlocks, **params)) < 1e-12


@pytest.mark.parametrize(
    ("old", "new", "rule", "weigh"),
    [
        (UNIT_NORM, "return groups.norms**-0.5", "PCNGD", lambda norms: norms**-0.5),
        # These two outdate the decorator above them.
        (UNIT_NORM, "return groups.norms.mean() / groups.norms", "PCNGD", lambda norms: norms.mean() / norms),
        (MEAN, "return groups.gram.diagonal()", "GD", lambda norms: norms**2),
    ],
)
def test_an_edited_line_gives_the_rule_that_it_says(edited, old, new, rule, weigh):
    bricks = edited(old, new).Bricks(SMALL | {"algorithm": rule, "precision": "fp64", "BS": 5})
    batch = next(zip(*bricks.loaders, strict=True))
    gradients = torch.stack([naive.summed_gradient(bricks.model, inputs, targets) for inputs, targets in batch])
    expected = weigh(gradients.norm(dim=1)) @ gradients
    assert naive.relative_error(naive.flat(bricks.direction(batch).values()), expected) < 1e-12


@pytest.mark.parametrize(
    ("old", "new", "options", "what"),
    [
        (UNIT_NORM, "return 1 / (groups.norms + 1e-6)", {}, "the rule PCNSGD+O"),
        (UNIT_NORM, "return 1 / groups.norms.clamp(min=1e-10)", {}, "the rule PCNSGD+O"),
        (UNIT_NORM, "return groups.norms**-0.5", {"algorithm": "FedPCN", "clients": 2}, "the rule FedPCN"),
        ("Rule(oversampled,                   unit_norm)", "Rule(proportional, unit_norm)", {}, "the rule PCNSGD+O"),
        (".copysign(projections)", "", {"algorithm": "PCNSGD+R"}, "the rule PCNSGD+R"),
        (".fill_diagonal_(1)", "", {"algorithm": "PCNSGD+R", "rescale": "product"}, "with --rescale product"),
        ("** 0.25", "** 0.5", {"loss": "ldam"}, "the loss ldam"),
        ("epoch >= 80)", "epoch >= 81)", {"schedule": "decades"}, "the schedule decades"),
        ("lr, momentum, weight", "lr, momentum, nesterov=True, weight", {"momentum": 0.9}, "the optimiser sgd"),
        (UNIT_NORM, "floored = groups.norms.clamp_min(1e-12)\n    return floored**-1", {}, None),
        ("Rule(oversampled,                   unit_norm)", "Rule(oversampled, lambda g: unit_norm(g))", {}, None),
        (MEAN, "return 2 * groups.sizes", {}, None),
    ],
)
def test_an_edit_stops_a_stored_run_and_a_refactoring_does_not(edited, tmp_path, capsys, old, new, options, what):
    settings = SMALL | {"gradient_sample": 0, "measurements": 0} | options
    before = runs.contents(runs.run(tmp_path / "stored", steps=1, **settings))
    edited(old, new)
    likeness = runs.config(runs.run(tmp_path / "new", steps=0, **settings))["likeness"]
    folder = runs.run(tmp_path / "stored", status=2 if what else 0, steps=2, **settings)
    assert (likeness == runs.config(folder)["likeness"]) == (what is None)
    if what:
        assert f"{what} has been edited" in capsys.readouterr().err and runs.contents(folder) == before


def test_a_users_rule_follows_an_edit_of_the_formula_that_it_calls_and_no_refactoring(edited):
    def digest(blocks):
        return provenance.users_digest(blocks.Rule(blocks.shuffled, blocks.unit_norm))

    assert digest(edited(UNIT_NORM, "return groups.norms.clamp(min=1e-12).reciprocal()")) == digest(CodeBlocks)
    assert digest(edited(UNIT_NORM, "return groups.norms**-0.5")) != digest(CodeBlocks)


def test_every_built_in_definition_computes_what_it_did_when_it_was_released():
    """If this fails, stored runs would be refused as edited."""
    cases = [{"algorithm": name} for name in CodeBlocks.RULES] + [{"algorithm": "PCNSGD+R", "rescale": "product"}]
    tables = {"loss": CodeBlocks.LOSSES, "optimizer": CodeBlocks.OPTIMIZERS, "schedule": CodeBlocks.SCHEDULES}
    cases += [{key: name, "horizon": 5, "weight_decay": 0.1} for key, table in tables.items() for name in table]
    found = {}
    for params in cases:
        found |= provenance.step_digests(CodeBlocks.checked(params | {"Dataset": "ColoredMNIST"}))
    assert found == RELEASED
