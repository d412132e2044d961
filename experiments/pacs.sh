#!/usr/bin/env bash
# Every rule on PACS's frozen features, from each set of one or two domains to the others. The size gpu fine-tunes
# a ResNet-50 instead. Trainings="photo cartoon,photo,sketch" runs those.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"
. "$experiments/domain_rules.sh"

export BS=112  # divides among the 14 groups of PCNSGD+O too
steps=400 penalties="1|10|100"
if [ "$size" = cpu ]; then use_pacs_features; else
    export Dataset=PACS Architecture=timm:resnet50.a1_in1k
    steps=5000 first_rate=3e-5
fi

a=art_painting c=cartoon p=photo s=sketch
for train in ${Trainings:-$a,$c $a,$p $a,$s $c,$p $c,$s $p,$s $a $c $p $s}; do
    contest "$train"
done
