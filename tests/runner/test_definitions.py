"""Networks, rules, data sets and measures of a user's own, with the examples of docs/extending.md."""

import signal
import subprocess
import time
from collections import deque

import naive
import numpy as np
import pytest
import runs
import torch
from dashboard_readers import tensorboard_curves
from PIL import Image
from released import cases
from runs import DEFINITIONS
from torch import nn

import CodeBlocks
import MainBlock
from pcngd import cli
from pcngd.errors import BadInput
from pcngd.gradients.gradient import Gradient
from pcngd.runner.code_digest import code_digest

OWN = {"Dataset": "Rings", "Architecture": "Wide", "algorithm": "ClassMomentum", "beta": 0.5, "DP": 0.2}
ALGORITHMS = CodeBlocks.definitions().algorithms()


def test_what_is_defined_is_listed_named_shown_reported_and_loaded(tmp_path, mine, capsys):
    assert MainBlock.main(["--list", "--define", str(mine)]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in ("Rings", "Wide", "Tempered", "--beta", "weights/largest", "PCNSGD+O"))
    folder = runs.run(tmp_path / "out", steps=3, define=mine, **OWN)
    assert folder.parent.name == "ClassMomentum_LR0.1_BS64_beta-0.5"
    net = CodeBlocks.load_net(folder)
    assert type(net) is nn.Sequential
    assert net.curve("weights/largest")[-1] == float(runs.weights(folder).abs().max())
    assert {"weights/largest", "rule/speed/1"} <= set(tensorboard_curves(folder))
    del CodeBlocks.NETS["Wide"], CodeBlocks.RULES["ClassMomentum"]
    assert cli.main(["report", str(tmp_path / "out")]) == 0
    assert "ClassMomentum" in (tmp_path / "out/report/summary.csv").read_text(encoding="utf-8-sig")
    with pytest.raises(BadInput, match="--define"):
        CodeBlocks.load_net(folder)


def test_class_momentum_is_its_formula(tmp_path, mine):
    bricks, velocity = CodeBlocks.Bricks(OWN | {"define": mine, "DP": 0, "precision": "fp64", "wandb": "off"}), 0
    for _, batch in zip(range(3), zip(*bricks.loaders, strict=True), strict=False):
        velocity = 0.5 * velocity + torch.stack([naive.summed_gradient(bricks.model, x, y) for x, y in batch])
        direction = bricks.direction(bricks.draw_batch())
        assert naive.relative_error(naive.flat(direction.values()), naive.normalised_sum(velocity)) < 1e-10
        bricks.update(direction)


def test_a_rule_with_state_resumes_bit_for_bit_after_a_kill(tmp_path, mine):
    settings = OWN | {"define": mine, "steps": 300, "measure_every": 30, "checkpoint_seconds": 0.01}
    with subprocess.Popen(runs.command(tmp_path / "killed", **settings)) as process:
        while sum(len(path.read_bytes().splitlines()) for path in tmp_path.rglob("metrics.jsonl")) < 3:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    killed, whole = (runs.run(tmp_path / name, **settings) for name in ("killed", "whole"))
    assert torch.equal(runs.weights(killed), runs.weights(whole)) and runs.metrics(killed) == runs.metrics(whole)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_repeats_and_resumes_bit_for_bit(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.save_data()
    settings = {"Dataset": "Arrays", "DataFolder": "small.npz", "Architecture": "MLP:4", "BS": 12, "DP": 0.2}
    settings |= {"algorithm": name, "momentum": 0.5, "measure_every": 3, "clients": 3, "participation": 0.7}
    runs.run("parts", steps=3, **settings)
    parts, whole = (runs.run(folder, steps=11, **settings) for folder in ("parts", "whole"))
    assert torch.equal(runs.weights(parts), runs.weights(whole)) and runs.metrics(parts) == runs.metrics(whole)


class Hoarder(CodeBlocks.Rule):
    batches = CodeBlocks.shuffled

    def start(self):
        self.recent, self._sums, self.layer = deque(maxlen=2), Gradient(), nn.BatchNorm1d(1)
        self.draws = np.random.default_rng(1), torch.Generator().manual_seed(1), {3: np.float32(1)}

    def direction(self, gradients):
        self._sums.add(gradients.normalised_sum())
        self.recent.append(self.draws[0].random() + torch.rand((), generator=self.draws[1]) + self.draws[2][3])
        self.layer(torch.rand(2, 1))
        return Gradient((p, part * sum(self.recent) * self.layer.running_mean[0]) for p, part in self._sums.items())


def test_state_of_many_kinds_resumes_and_any_other_is_refused_by_name(tmp_path, monkeypatch, capsys):
    CodeBlocks.RULES["Hoarder"] = Hoarder
    runs.run(tmp_path / "parts", steps=3, algorithm="Hoarder")
    parts, whole = (runs.run(tmp_path / name, steps=6, algorithm="Hoarder") for name in ("parts", "whole"))
    assert torch.equal(runs.weights(parts), runs.weights(whole))
    monkeypatch.setattr(Hoarder, "start", lambda self: setattr(self, "thing", object()))
    assert MainBlock.main(runs.arguments(tmp_path / "other", steps=1, algorithm="Hoarder")) == 2
    assert "self.thing" in capsys.readouterr().err and not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("nn.ReLU()", "nn.Tanh()", "the network Wide"),
        ("256", "255", "the network Wide"),
        ("self.beta * self.velocity", "self.beta * self.velocity / 2", "the rule ClassMomentum"),
        ("dim=1).sum(0)", "p=1).sum(0)", "the rule ClassMomentum"),
        ("batches = CodeBlocks.oversampled", "batches = CodeBlocks.proportional", "the rule ClassMomentum"),
        ("# a row for each class", "# one row a class\n\n", None),
        ('"""v_l ←', '"""Momentum:\n\n    v_l ←', None),
        ("def start(self):", 'def start(self):\n        """At rest."""', None),
        ("norms**-0.5", "norms**-0.25", None),
    ],
)
def test_an_edited_definition_is_noticed_and_an_edited_comment_is_not(tmp_path, mine, capsys, old, new, what):
    before = runs.contents(runs.run(tmp_path / "out", steps=2, define=mine, **OWN))
    assert old in DEFINITIONS
    mine.write_text(DEFINITIONS.replace(old, new), encoding="utf-8")
    for steps in (2, 4):
        folder = runs.run(tmp_path / "out", status=2 if what else 0, steps=steps, define=mine, **OWN)
    if what:
        assert f"{what} has been edited" in capsys.readouterr().err and runs.contents(folder) == before
        runs.run(tmp_path / "out", status=2 * (old == "256"), steps=4, define=mine, accept_edits=True, **OWN)


@pytest.mark.parametrize(
    ("made", "read"),
    [
        ("P = {}", "P"),
        ("import types; P = types.SimpleNamespace(power={})", "P.power"),
        ("import numpy; P = numpy.float32({})", "float(P)"),
        ("import fractions; P = fractions.Fraction({})", "float(P)"),
        ("import types; P = types.ModuleType('P'); P.__file__, P.power = '/mine/P.py', {}", "P.power"),
    ],
)
def test_an_edited_constant_that_a_weighting_reads_is_noticed(tmp_path, mine, made, read):
    for power, status in ((0.5, 0), (0.5, 0), (0.25, 2)):
        rule = f"Rule(oversampled, lambda groups: groups.norms ** -{read})"
        mine.write_text(f"from CodeBlocks import *\n{made.format(power)}\nRULES['T'] = {rule}")
        runs.run(tmp_path / "out", status=status, steps=1, define=mine, algorithm="T")


def test_a_list_in_the_classs_body_is_saved_and_a_global_one_is_refused(tmp_path, mine, capsys):
    rule = "class T(Rule):\n batches, seen = oversampled, []\n def weights(self, groups):\n  {0}.append(1)\n"
    rule += "  return 1 / groups.norms / len({0})\nRULES['T'], SEEN = T, []"
    mine.write_text("from CodeBlocks import *\n" + rule.format("self.seen"))
    runs.run(tmp_path / "parts", steps=2, define=mine, algorithm="T")
    parts, whole = (runs.run(tmp_path / name, steps=4, define=mine, algorithm="T") for name in ("parts", "whole"))
    assert torch.equal(runs.weights(parts), runs.weights(whole)) and "global" not in capsys.readouterr().err
    mine.write_text("from CodeBlocks import *\n" + rule.format("SEEN"))
    runs.run(tmp_path / "global", status=2, steps=3, define=mine, algorithm="T")
    assert "changes a global" in capsys.readouterr().err
    runs.run(tmp_path / "on purpose", steps=3, define=mine, algorithm="T", accept_edits=True)


def test_a_package_from_another_environment_counts_by_its_name():
    def digest(file, power):
        names = {}
        exec(compile(f"def weights(groups): return groups.norms**{power}", file, "exec"), names)
        return code_digest(names["weights"])

    assert digest("/borrowed/site-packages/library.py", 1) == digest("/borrowed/site-packages/library.py", 2)
    assert digest("/home/mine.py", 1) != digest("/home/mine.py", 2)


class Pictures(torch.utils.data.Dataset):
    classes = ("dark", "light")

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return Image.new("RGB", (8 + index % 3, 8), (200 * (index > 8), index, 0)), int(index > 8)


def test_a_data_set_of_images_keeps_its_class_names_and_its_advice_works(tmp_path, capsys):
    CodeBlocks.DATASETS["Pictures"] = lambda folder: {"train": Pictures(), "test": Pictures()}
    assert MainBlock.main(runs.arguments(tmp_path, Dataset="pictures")) == 2
    assert "--image-size" in capsys.readouterr().err
    config = runs.config(runs.run(tmp_path, Dataset="pictures", Architecture="CNN", image_size=8, steps=1))
    assert (config["classes"], config["class_counts"], config["input_shape"]) == (["dark", "light"], [9, 3], [3, 8, 8])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x = 1\n1 / 0", {}, "line 2: ZeroDivisionError"),
        ("RULES['R'] = 3", {"algorithm": "R"}, "no algorithm"),
        ("RULES['R'] = Rule(weights=mean)", {"algorithm": "R"}, "needs batches"),
        ("RULES['R'] = Rule(oversampled)", {"algorithm": "R"}, "has no step"),
        ("RULES['R'] = type('R', (Rule,), {'momentum': option(0.5)})", {}, "rename it"),
        ("NETS['N'] = lambda spec: __import__('torch').nn.Flatten()", {"Architecture": "N"}, "no trainable"),
        ("NETS['N'] = lambda spec: __import__('torch').nn.Linear(8, 3)", {"Architecture": "N"}, "spec.classes"),
        ("NETS['N'] = lambda spec: __import__('torch').nn.Linear(5, 3)", {"Architecture": "N"}, "cannot take"),
        ("DATASETS['D'] = lambda folder: {'learn': []}", {"Dataset": "D"}, "names the splits"),
        ("MEASURES['m'] = lambda net: 'high'", {}, "return a number"),
        ("MEASURES['test/recall'] = lambda net: 1", {}, "built-in measure"),
        ("MEASURES['m'] = lambda net: 1 / 0", {}, "MEASURES['m']"),
    ],
)
def test_a_faulty_definition_gets_one_message_before_any_training(tmp_path, mine, capsys, text, options, message):
    mine.write_text(f"from CodeBlocks import *; {text}")
    assert MainBlock.main(runs.arguments(tmp_path / "out", steps=2, define=mine, **options)) == 2
    assert message in capsys.readouterr().err


def test_the_loaders_are_data_loaders_over_what_training_draws():
    bricks = CodeBlocks.Bricks({"algorithm": "ShuffledSGD", "imbalance": 10, "BS": 100, "wandb": "off"})
    assert all(type(loader) is torch.utils.data.DataLoader for loader in bricks.loaders)
    sizes = []
    for parts in (parts for _ in range(2) for parts in zip(*bricks.loaders, strict=True)):
        batch = bricks.draw_batch()
        inputs, targets = batch.fetch(range(sum(batch.sizes)))
        assert torch.equal(inputs[targets.argsort(stable=True)], torch.cat([x for x, _ in parts]))
        sizes.append([len(y) for _, y in parts])
        assert torch.equal(*(naive.flat(bricks.direction(given).values()) for given in (batch, parts)))
        bricks.update(bricks.direction(batch))
    assert sizes[:5] != sizes[5:] and np.sum(sizes[:5], 0).tolist() == bricks._trainer.data.counts
