#!/usr/bin/env python3
"""One run: train one network with one rule, and measure it on the way.

    python3 MainBlock.py SampleIndex FolderName Dataset Architecture DataFolder LR BS GF DP [options]

`--help` explains the options, and `--list` names the data sets, networks, algorithms and losses.
PythonRunManager.sh calls this once for each run of a sweep.
"""

import sys
from collections.abc import Sequence
from typing import Any

from pcngd.errors import exit_status, say
from pcngd.runner.command_line import define_files, read_command_line, wants_listing

# Edit freely, or add any other option. The command line wins, and --no-defaults ignores this block.
DEFAULTS: dict[str, Any] = {
    # The rule and its budget
    "algorithm": "PCNSGD+O",
    "epochs": 10,
    "steps": None,
    "seed": None,
    "stop_after": None,
    "define": None,
    # The data
    "classes": None,
    "imbalance": None,
    "profile": "exp",
    "majority": None,
    "data_seed": 0,
    "valid_from": "test",
    # Your own images and tables, and pretrained networks
    "image_size": None,
    "freeze": False,
    "label": None,
    "drop_columns": None,
    "text_columns": None,
    "header_line": None,
    "decimal": None,
    "dates": None,
    "sheet": None,
    # Additions to the rule. With all of them off, a step is exactly its formula.
    "optimizer": "sgd",
    "momentum": 0.0,
    "weight_decay": 0.0,
    "schedule": "constant",
    "horizon": None,
    "augment": "none",
    "loss": "cross-entropy",
    "first_rule": None,
    "first_steps": None,
    "first_lr": None,
    # Measuring and logging
    "measurements": None,
    "measure_every": None,
    "gradient_sample": None,
    "tau_threshold": 0.7,
    "checkpoint_seconds": 60.0,
    "wandb": "auto",
    # The machine
    "device": "auto",
    "precision": "fp32",
    "engine": "auto",
    "batch_norm": "exact",
    "process_timeout": 600.0,
}


def run(arguments: Sequence[str]) -> None:
    if wants_listing(arguments):
        import CodeBlocks

        say(CodeBlocks.definitions(define_files(arguments, DEFAULTS)).listing())
        return
    params = read_command_line(arguments, DEFAULTS)

    import CodeBlocks  # only now, so that --help and most refusals do not wait for torch

    params["seed"] = CodeBlocks.choose_seed(params)
    bricks = CodeBlocks.Bricks(params)

    # The run is opened where it stopped. It saves checkpoints, and closes with its table.
    with bricks.open_run():
        bricks.measure_if_due()
        for _ in bricks.remaining_steps():
            batch = bricks.draw_batch()
            direction = bricks.direction(batch)
            bricks.update(direction)
            bricks.measure_if_due()


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: run(sys.argv[1:] if arguments is None else arguments))


if __name__ == "__main__":
    sys.exit(main())
