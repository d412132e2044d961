#!/usr/bin/env bash
# Arjovsky et al.'s recipe on Colored MNIST, whose settings were tuned on the test domain; then the same with two logits.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=ColoredMNIST Algorithm=IRM LR=4.9e-4 Architecture=${Networks:-OneLogitMLP:390x390 MLP:390x390}

# Their L2 term is 1.108e-3·‖x‖², and the weight decay is its gradient.
sweep --subsample --domain-size 25000 --whole-set --optimizer adam --weight-decay 2.216e-3 --steps 501 \
    --irm-weight 91257 --irm-warmup 190 --measure-every 10 --gradient-sample 0
