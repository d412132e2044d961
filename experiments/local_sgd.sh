#!/usr/bin/env bash
# Stich's experiment: the steps that Local SGD needs to come near the optimum of logistic regression on w8a.
# DataFolder must hold libsvm/w8a. LR=auto seeks recall, not a low objective, so each cell has its rate, which is η/2.
# Replica 1 chose them, and is left out since its luck would count. Replicas="1 1" LR="1 2 4" tries others.
Replicas=${Replicas:-2 4}
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=w8a Architecture=Logistic Algorithm=LocalSGD BS=4
decay=4.020181310177089e-05  # 2/n

# K, H, LR, and the budget in steps.
cell() {
    LR=${given_rates:-$3} sweep --define "$experiments/w8a.py" --clients "$1" --local-steps "$2" --steps "$4" \
        --weight-decay $decay --measure-every $(($4 / 64)) --gradient-sample 0
}

cell 1 16 0.25 40960  # a lone client's path does not depend on H
for H in 1 4 16 64 256; do cell 4 $H 1 12288; done
cell 16 1 4 2560
cell 16 4 4 3072
cell 16 16 2 4096
cell 16 64 2 4096
cell 16 256 2 6144
cell 64 1 16 640
cell 64 4 4 2048
cell 64 16 4 3072
cell 64 64 2 4096
cell 64 256 2 12288
