#!/usr/bin/env bash
# Two questions about fixed settings, which no selection may touch.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/domain_rules.sh"

export LR=0.003
results=$FolderName
recipe=(--optimizer adam --steps 400 --measurements 0 --gradient-sample 0)

# Does the spread between the training domains decide what a strong penalty gains? Pooled, each set is 0.2.
export FolderName=$results/spread Dataset=ColoredMNIST Architecture=MLP:64x64 BS=2000
for train in 0.2 0.2,0.2 0.15,0.25 0.05,0.35; do
    Algorithm="ERM IRM VREx" sweep "${recipe[@]}" --train-domains $train --subsample --domain-size "$(each_domain $train)" \
        --weight-decay 2e-3 --irm-weight 10000 --irm-warmup 150 --vrex-weight 10000 --vrex-warmup 150
done

# Do IRM and DANN fall to chance because of their settings? One replica on each pair of PACS's domains.
export FolderName=$results/harsh BS=112
use_pacs_features
Replicas="1 1" pairs="train-domains=0,1|0,2|0,3|1,2|1,3|2,3"
Algorithm=ERM  Vary=$pairs                                       sweep "${recipe[@]}"
Algorithm=IRM  Vary="$pairs irm-weight=10|1000 irm-warmup=0|100" sweep "${recipe[@]}"
Algorithm=DANN Vary="$pairs dann-weight=1|100 dann-ramp=0|100"   sweep "${recipe[@]}"
