#!/usr/bin/env bash
# Two classes of CIFAR-10, with 5,000 and 714 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=7 BS=64
shrink_on_a_cpu CIFAR10 16
compare "SGD:0.03 SGD+O:0.03 PCNSGD:0.3 PCNSGD+O:0.1" --classes automobile,truck --measurements 40
