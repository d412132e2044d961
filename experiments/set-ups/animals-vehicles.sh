#!/usr/bin/env bash
# CIFAR-10's six animals against its four vehicles, with 30,000 and 500 examples.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/budgets.sh"

export Dataset=CIFAR10 Imbalance=60 BS=64
classes=(--classes "2+3+4+5+6+7,0+1+8+9")
compare "${classes[@]}"

add_rates SGD 0.1 "${classes[@]}"  # the search gives it an unstable rate, for its lucky peaks
add_rates PCNSGD "0.3 1 3" "${classes[@]}"  # the search stays among small rates, which all end at chance
