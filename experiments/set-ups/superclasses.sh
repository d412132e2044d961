#!/usr/bin/env bash
# CIFAR-100's 20 superclasses, each 0.85 of the one before: from 2,500 examples to 113.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR100 Imbalance=21.93 BS=60
shrink_on_a_cpu superclasses 16
merging=()
[ "$size" = cpu ] || merging=(--classes superclasses)  # the small copy is merged already
compare "SGD:0.03 SGD+O:0.03 PCNSGD:0.1 PCNSGD+O:0.03" "${merging[@]}" --measurements 0 --tau-threshold 0.15
