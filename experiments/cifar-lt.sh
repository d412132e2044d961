#!/usr/bin/env bash
# The usual CIFAR-LT table: ResNet-32 with BatchNorm for 200 epochs, tested on the whole test split. One row:
#
#   Rows=ldam-drw Dataset=CIFAR100 experiments/cifar-lt.sh Data gpu
#
# The size cpu only checks that the rows run.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/long_tail.sh"

export Dataset=${Dataset:-CIFAR10} Imbalance=100 Architecture=CifarResNet32 BS=128 LR=auto:0.1
epoch=$([ "$Dataset" = CIFAR100 ] && echo 85 || echo 97)  # steps, so that oversampling gets no more of them
steps=$((200 * epoch)) second_stage=$((10 * epoch))
[ "$size" = gpu ] || LR=0.1 steps=2 second_stage=2

for name in ${Rows:-$ROWS ldam-drw-sam tau-norm}; do
    row "$name" --valid-from none --momentum 0.9 --weight-decay 2e-4 --schedule step --augment --steps $steps \
        --train-sample 1000 --gradient-sample 0
done
