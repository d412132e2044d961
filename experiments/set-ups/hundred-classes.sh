#!/usr/bin/env bash
# CIFAR-100, each class 0.955 of the one before: from 500 examples to 5.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR100 Imbalance=95.426 BS=200
shrink_on_a_cpu CIFAR100 16
compare "SGD:0.1 SGD+O:0.1 PCNSGD:0.03 PCNSGD+O:0.03" --measurements 0 --tau-threshold 0.15
