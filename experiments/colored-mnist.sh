#!/usr/bin/env bash
# Every rule on Colored MNIST, tested at rising correlation shift.
# Trainings="0.1,0.2" runs only the usual training domains.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/domain_rules.sh"

export Dataset=ColoredMNIST Architecture=MLP:64x64 BS=512
steps=400 penalties="10|300|10000"
[ "$size" = cpu ] || Architecture=MLP:390x390 steps=4000

for train in ${Trainings:-0.1,0.2 0.1,0.5}; do
    contest "$train" --test-domains 0.3,0.5,0.7,0.9 --subsample --domain-size "$(each_domain "$train")" --weight-decay 1e-3
done
