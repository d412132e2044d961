#!/usr/bin/env bash
# The claims that are about fixed rates and single steps, on the authors' problems at 7:1 and at 60:1.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=CIFAR10 BS=64
results=$FolderName

for problem in "7 automobile,truck" "60 2+3+4+5+6+7,0+1+8+9"; do
    read -r ratio classes <<<"$problem"
    on_all_examples=(--classes "$classes" --imbalance "$ratio" --gradient-sample 50000)
    # What each of the first small steps does to each class's loss.
    FolderName=$results-small-steps Algorithm="GD PCNGD" LR=0.001 BS=256 sweep "${on_all_examples[@]}" \
        --steps 3 --measure-every 1
    # p_l: how well a class's part of the batch points along its whole gradient.
    FolderName=$results-projections Algorithm=PCNSGD LR=0.03 sweep "${on_all_examples[@]}" \
        --steps 600 --measure-every 200
done

# How long SGD's drop lasts, when only the ratio changes.
FolderName=$results-recovery Algorithm=SGD LR=0.02 Imbalance="7 60" sweep \
    --classes automobile,truck --steps 2000 --measurements 30 --even-measurements 40 --train-sample 1000 --gradient-sample 0
