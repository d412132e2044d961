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
Algorithm="FedAvg FedProx" Vary=$settings search_from 0.1  "${recipe[@]}" --local-steps 15
Algorithm=SCAFFOLD Vary=${settings%% *}   search_from 0.03 "${recipe[@]}" --local-steps 15
Algorithm=FedAvg                          search_from 0.1  "${recipe[@]}" --local-steps 15 --local-rule SGD+O
Algorithm=FedAvg                          search_from 0.01 "${recipe[@]}" --local-steps 15 --local-rule PCNSGD+O
Algorithm=FedPCN BS=750                   search_from 0.3  "${recipe[@]}"
