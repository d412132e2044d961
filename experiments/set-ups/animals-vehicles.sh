#!/usr/bin/env bash
# CIFAR-10's six animals against its four vehicles, with 30,000 and 500 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=60 BS=64
compare "SGD:0.1 SGD+O:0.01 PCNSGD:1 PCNSGD+O:0.1" --classes "2+3+4+5+6+7,0+1+8+9"
