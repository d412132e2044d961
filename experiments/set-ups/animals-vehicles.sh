#!/usr/bin/env bash
# CIFAR-10's six animals against its four vehicles, with 30,000 and 500 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=60 BS=64
classes=(--classes "2+3+4+5+6+7,0+1+8+9")
compare "${classes[@]}"

if on_cpu_with SGD; then  # the search gives SGD an unstable rate, for its lucky peaks
    Rules=SGD LR=0.1 compare "${classes[@]}"
fi
if on_cpu_with PCNSGD; then  # the search stays among small rates, which all end at chance
    Rules=PCNSGD LR="0.3 1 3" compare "${classes[@]}"
fi
