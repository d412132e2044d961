#!/usr/bin/env bash
# Imbalanced classes on skewed clients: FedAvg, FedProx and SCAFFOLD against per-class rules, on the clients or the server.
#
#   experiments/skewed_clients.sh DataFolder [cpu|gpu]
set -u
export DataFolder=${1:?give the DataFolder} FolderName=${FolderName:-Results/skewed_clients}
export Imbalance=100 Seed=2023
if [ "${2:-cpu}" = cpu ]; then
    export Dataset=MNIST Architecture=MLP:200x200
    rounds=100
else
    export Dataset=CIFAR10 Architecture=CNN
    rounds=1000
fi

sweep() {
    "$(dirname "$0")/../PythonRunManager.sh" 1 3 --clients 20 --partition dirichlet:0.3 --participation 0.5 \
        --rounds $rounds --measurements 0 --even-measurements 20 --gradient-sample 0 --wandb off "$@"
}

# Under every rule, a client sees about as many examples in a round as the average client holds.
Algorithm="FedAvg FedProx SCAFFOLD" LR=auto:0.1 BS=50 Vary="loss=cross-entropy|balanced-softmax prox-mu=0.01|0.1|1" \
    sweep --local-steps 15
Algorithm=FedAvg LR=auto:0.1 BS=50 sweep --local-steps 15 --local-rule SGD+O
Algorithm=FedAvg LR=auto:0.01 BS=50 sweep --local-steps 15 --local-rule PCNSGD+O
Algorithm=FedPCN LR=auto:0.1 BS=750 sweep
