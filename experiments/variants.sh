#!/usr/bin/env bash
# One bounded try to win the match, with its recipe. The held-out tail is too small to tell close rules apart, so this
# explores on the validation half of the test split, with one replica.
# shellcheck source=experiments/study.sh
. "$(dirname -- "$0")/study.sh"

export Dataset=CIFAR10 Imbalance=100 BS=60
steps=2000
[ "$size" = cpu ] || Architecture=ResNet32 GF=8 BS=120 steps=20000
recipe=(--define "$experiments/variants.py" --momentum 0.9 --schedule cosine --augment --steps $steps --measurements 0
        --even-measurements 8 --train-sample 1000 --gradient-sample 0)

Replicas="1 1"
Algorithm="SGD+O Bisection-batch+O"       search_from 0.01  "${recipe[@]}"
Algorithm="PCNSGD+O Thirds+O"             search_from 0.03  "${recipe[@]}"
Algorithm="Tempered Tempered+O"           search_from 0.003 "${recipe[@]}"
Algorithm="ClassMomentum ClassMomentum+O" search_from 0.1   "${recipe[@]}" --momentum 0
Algorithm=PCNSGD+O                        search_from 0.01  "${recipe[@]}" --first-rule SGD --first-steps $((steps * 3 / 5))

# The variant that did best in both macro recall and the worst class meets the match's leaders, on fresh seeds.
Replicas="2 4"
Algorithm=SGD+O      search_from 0.01  "${recipe[@]}"
Algorithm=PCNSGD+O   search_from 0.03  "${recipe[@]}"
Algorithm=Tempered+O search_from 0.003 "${recipe[@]}"
