#!/usr/bin/env bash
# FedAvg's rounds to 97% on MNIST, against whole-client batches, and the bytes that compression saves.
# LR=auto seeks the highest recall, not the soonest 97%, so each row has its rate. LR="0.05 0.1 0.2" tries others.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=MNIST Architecture=MLP:200x200 Imbalance=none Algorithm=FedAvg

# The partition, BS, LR, the budget in rounds, the rounds between measurements, and options.
row() {
    BS=$2 LR=${given_rates:-$3} sweep --clients 100 --participation 0.1 --partition "$1" --rounds "$4" --measure-every "$5" \
        --tau-threshold 0.97 --gradient-sample 0 "${@:6}"
}

row iid 10 0.1 50 2
row iid 600 0.4 480 20
row shards:2 10 0.1 300 10
row shards:2 600 0.2 900 30

Vary="compress=quantize:2|randk:0.1|topk:0.1" row iid 10 0.1 50 2
row iid 10 0.1 50 2 --compress quantize:2 --compress-down quantize:2
row iid 10 0.1 120 5 --compress topk:0.01
