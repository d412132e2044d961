#!/usr/bin/env bash
# Imbalanced classes on skewed clients: FedAvg, FedProx and SCAFFOLD against per-class rules, on clients or the server.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=MNIST Architecture=MLP:200x200 Imbalance=100 BS=50
rounds=100
[ "$size" = cpu ] || Dataset=CIFAR10 Architecture=CNN rounds=1000
recipe=(--clients 20 --partition dirichlet:0.3 --participation 0.5 --rounds $rounds
        --measurements 0 --even-measurements 20 --gradient-sample 0)
settings="loss=cross-entropy|balanced-softmax prox-mu=0.01|0.1|1"

# Under every rule, a client sees about as many examples in a round as the average client holds.
Algorithm="FedAvg FedProx SCAFFOLD" Vary=$settings LR=auto:0.1 sweep "${recipe[@]}" --local-steps 15
Algorithm=FedAvg LR=auto:0.1  sweep "${recipe[@]}" --local-steps 15 --local-rule SGD+O
Algorithm=FedAvg LR=auto:0.01 sweep "${recipe[@]}" --local-steps 15 --local-rule PCNSGD+O
Algorithm=FedPCN LR=auto:0.1 BS=750 sweep "${recipe[@]}"

# The search sees one replica. For these it can pick 0.3, where others diverge, so they also get the next rate down.
Algorithm="FedAvg FedProx" Vary=$settings LR=0.1 sweep "${recipe[@]}" --local-steps 15
Algorithm=FedAvg LR=0.1 sweep "${recipe[@]}" --local-steps 15 --local-rule SGD+O
