#!/usr/bin/env bash
# The paper's main picture: under plain descent the rare class first gets worse, and under normalised descent it does
# not. The data are one of the authors' set-ups: 5,000 automobiles and 714 trucks from CIFAR-10.
#
#   experiments/paper.sh DataFolder [cpu|gpu]
#
# The size cpu trains the CNN on two replicas, at small rates that are not tuned. The size gpu searches each rate, and
# trains the authors' three networks on three replicas, for the 1,500 epochs at BS 1,024 that their code gives its CNN.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=CIFAR10 Imbalance=7
problem=(--classes automobile,truck)

if [ "$size" = cpu ]; then
    export Jobs=${Jobs:-2}
    Replicas=${Replicas:-1 2}
    problem+=(--train-sample 1000 --gradient-sample 0)
    whole_set=(--steps 40 --measurements 8 --even-measurements 5)
    batches=(--steps 1000 --measurements 16 --even-measurements 5)
    Algorithm=GD       LR=${given_rates:-0.01} BS=256 sweep "${problem[@]}" "${whole_set[@]}"
    Algorithm=PCNGD    LR=${given_rates:-0.3}  BS=256 sweep "${problem[@]}" "${whole_set[@]}"
    Algorithm=SGD      LR=${given_rates:-0.01} BS=64  sweep "${problem[@]}" "${batches[@]}"
    Algorithm=PCNSGD+O LR=${given_rates:-0.03} BS=64  sweep "${problem[@]}" "${batches[@]}"
else
    for network in "CNN 0" "VGG16 16" "ResNet18 16"; do
        read -r Architecture GF <<<"$network"
        Algorithm="GD PCNGD SGD PCNSGD+O" BS=1024 search_from 0.01 "${problem[@]}" --epochs 1500 \
            --measurements 60 --even-measurements 20
    done
fi

python_module pcngd report "$FolderName"
for figure in "$FolderName"/report/figures/*/overview.png; do
    [ ! -e "$figure" ] || echo "The rare class's recall and loss: $figure"
done
