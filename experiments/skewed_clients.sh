#!/usr/bin/env bash
# Imbalanced classes on skewed clients: FedAvg, FedProx and SCAFFOLD against per-class rules, on clients or the server.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=MNIST Architecture=MLP:200x200 Imbalance=100
rounds=100
[ "$size" = cpu ] || Dataset=CIFAR10 Architecture=CNN rounds=1000

# The search sees one replica, and another may diverge at the winner. So all replicas also run at the first guess.
tuned_from() {
    for rate in "auto:$1" "$1"; do
        LR=$rate sweep --clients 20 --partition dirichlet:0.3 --participation 0.5 --rounds $rounds \
            --measurements 0 --even-measurements 20 --gradient-sample 0 "${@:2}"
    done
}

# Under every rule, a client sees about as many examples in a round as the average client holds.
Algorithm="FedAvg FedProx SCAFFOLD" BS=50 Vary="loss=cross-entropy|balanced-softmax prox-mu=0.01|0.1|1" \
    tuned_from 0.1 --local-steps 15
Algorithm=FedAvg BS=50 tuned_from 0.1 --local-steps 15 --local-rule SGD+O
Algorithm=FedAvg BS=50 tuned_from 0.01 --local-steps 15 --local-rule PCNSGD+O
Algorithm=FedPCN BS=750 tuned_from 0.1
