#!/usr/bin/env bash
# Our rules against the long-tail baselines, on all of CIFAR-10 at R = 100. Rates are tuned on examples held out of
# training; the winners train on everything, and are tested on the whole test split. Rows="crt PCNSGD" runs only those.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/long_tail.sh"

export Dataset=CIFAR10 Imbalance=100 BS=60
steps=2000 second_stage=400
[ "$size" = cpu ] || Architecture=ResNet32 GF=8 BS=120 steps=20000 second_stage=4000
shrink_on_a_cpu CIFAR10 16

for name in ${Rows:-$ROWS}; do
    case $name in mixup-drw | crt | PCNSGD*) known_rate=0.03 ;; *) known_rate=0.01 ;; esac
    LR=${given_rates:-auto:$known_rate} row "$name" --valid-from none --momentum 0.9 --schedule cosine --augment --steps $steps \
        --measurements 0 --even-measurements 8 --train-sample 1000 --gradient-sample 0
done
