#!/usr/bin/env bash
# Arjovsky et al.'s recipe on Colored MNIST, whose settings were tuned on the test domain.
# Draws="0" runs one draw of the data.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=ColoredMNIST Algorithm=IRM LR=4.9e-4 Architecture=OneLogitMLP:390x390
Replicas=${Replicas:-1 1}

# Their L2 term is 1.108e-3·‖x‖², and the weight decay is its gradient. Each of their restarts draws the flips anew.
for draw in ${Draws:-0 1 2}; do
    sweep --data-seed "$draw" --subsample --domain-size 25000 --whole-set --optimizer adam --weight-decay 2.216e-3 \
        --steps 501 --irm-weight 91257 --irm-warmup 190 --measure-every 10 --gradient-sample 0
done
