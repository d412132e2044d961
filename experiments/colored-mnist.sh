#!/usr/bin/env bash
# Every rule on Colored MNIST: the usual split, then training sets that are tested at rising correlation shift.
# Splits="0.1,0.2:0.9" runs only that one.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/domain_rules.sh"

export Dataset=ColoredMNIST Architecture=MLP:64x64 BS=512
steps=400 penalties="10|300|10000"
[ "$size" = cpu ] || Architecture=MLP:390x390 steps=4000

rising=0.3,0.5,0.7,0.9
for split in ${Splits:-0.1,0.2:0.9 0.1,0.5:$rising 0.3,0.3:$rising 0.3:$rising 0.1:$rising}; do
    train=${split%:*}
    contest "$train" --test-domains "${split#*:}" --subsample --domain-size "$(each_domain "$train")" --weight-decay 1e-3
done
