#!/usr/bin/env bash
# Imbalanced classes on skewed clients: FedAvg, FedProx and SCAFFOLD against per-class rules, on clients or the server.
# Rows="FedAvg FedPCN" runs only those.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=MNIST Architecture=MLP:200x200 Imbalance=100 BS=50
rounds=100
[ "$size" = cpu ] || Dataset=CIFAR10 Architecture=CNN rounds=1000
recipe=(--clients 20 --partition dirichlet:0.3 --participation 0.5 --rounds $rounds
        --measurements 0 --even-measurements 20 --gradient-sample 0)
losses="loss=cross-entropy|balanced-softmax"

# Under every rule, a client sees about as many examples in a round as the average client holds.
for name in ${Rows:-FedAvg FedProx SCAFFOLD local-SGD+O local-PCNSGD+O FedPCN}; do
    case $name in
        FedAvg)         Algorithm=FedAvg   Vary=$losses search_from 0.1  "${recipe[@]}" --local-steps 15 ;;
        FedProx)        Algorithm=FedProx  Vary="$losses prox-mu=0.01|0.1|1" search_from 0.1 "${recipe[@]}" --local-steps 15 ;;
        SCAFFOLD)       Algorithm=SCAFFOLD Vary=$losses search_from 0.03 "${recipe[@]}" --local-steps 15 ;;
        local-SGD+O)    Algorithm=FedAvg   search_from 0.1  "${recipe[@]}" --local-steps 15 --local-rule SGD+O ;;
        local-PCNSGD+O) Algorithm=FedAvg   search_from 0.01 "${recipe[@]}" --local-steps 15 --local-rule PCNSGD+O ;;
        FedPCN)         Algorithm=FedPCN BS=750 search_from 0.3 "${recipe[@]}" ;;
        *)              echo "there is no row '$name'; $0 lists them" >&2 && exit 2 ;;
    esac
done
