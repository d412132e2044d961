#!/usr/bin/env bash
# CIFAR-10, each class 0.6 of the one before: from 5,000 examples to 50.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=99.229 BS=60
shrink_on_a_cpu CIFAR10 16
compare "SGD:0.03 SGD+O:0.03 PCNSGD:0.1 PCNSGD+O:0.1" --measurements 0 --tau-threshold 0.3
