#!/usr/bin/env bash
# Two trials on data as users have them: a folder of photos with a frozen backbone, and a table.
# DataFolder must hold PACS/photo and libsvm/w8a.
# shellcheck source=experiments/set-ups/budgets.sh
. "$(dirname -- "$0")/set-ups/budgets.sh"

data=$DataFolder results=$FolderName

export FolderName=$results-photos Dataset=ImageFolder DataFolder=$data/PACS/photo
export Architecture=timm:resnet18.a1_in1k
Imbalance=20 BS=70 search_each "SGD:3 SGD+O:0.03 PCNSGD+O:0.03 Floored+O:0.18" \
    --define "$experiments/variants.py" --freeze --image-size 64 --steps 800 --measurements 8 --even-measurements 8

export FolderName=$results-table Dataset=Table DataFolder=$data/libsvm/w8a
Architecture=Linear BS=256 search_each "SGD:100 SGD+O:30 PCNSGD+O:1" \
    --steps 2000 --measurements 0 --even-measurements 8 "${cheap_measures[@]}"
