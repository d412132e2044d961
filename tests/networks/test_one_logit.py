"""OneLogitMLP."""

import runs
import torch

import CodeBlocks
import MainBlock

TWO_CLASSES = {"Architecture": "onelogitmlp:8", "classes": "3,8", "precision": "fp64"}


def test_the_engine_and_the_loop_train_it_alike_and_it_loads_with_one_output(tmp_path):
    engine, loop = (runs.run(tmp_path / name, engine=name, steps=3, **TWO_CLASSES) for name in ("auto", "loop"))
    torch.testing.assert_close(runs.weights(engine), runs.weights(loop))
    assert CodeBlocks.load_net(engine).layers[-1].weight.shape == (1, 8)


def test_more_than_two_classes_are_refused(tmp_path, capsys):
    assert MainBlock.main(runs.arguments(tmp_path / "runs", **TWO_CLASSES | {"classes": "3,5,8"})) == 2
    assert "is for two classes, not 3" in capsys.readouterr().err and not (tmp_path / "runs").exists()
