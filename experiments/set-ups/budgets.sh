# How the rules are compared on each of the authors' set-ups. Arguments are the options that make the data.
# On a CPU, Rules="SGD SGD+O" runs only those.

# shellcheck source=experiments/study.sh
. "$(dirname -- "${BASH_SOURCE[0]}")/../study.sh"

cheap_measures=(--train-sample 1000 --gradient-sample 0)

compare() {
    if [ "$size" = cpu ]; then
        Algorithm=${Rules:-SGD SGD+O PCNSGD PCNSGD+O} sweep --steps 2000 --measurements 16 --even-measurements 8 \
            "${cheap_measures[@]}" "$@"
    else
        for network in "CNN 0" "VGG16 16" "ResNet18 16"; do
            read -r Architecture GF <<<"$network"
            Algorithm="SGD SGD+O PCNSGD PCNSGD+O PCNSGD+R" BS=1024 sweep --steps 20000 --measurements 60 \
                --even-measurements 40 "$@"
            FolderName=$FolderName-whole-set Algorithm="GD PCNGD BISECTION" BS=1024 sweep --steps 3000 \
                --measurements 60 --even-measurements 40 "$@"
        done
    fi
}

# add_rates RULE "RATES" [options], where the CPU's search chose badly for that rule.
add_rates() {
    if [[ $size = cpu && " ${Rules:-$1} " = *" $1 "* ]]; then
        Rules=$1 LR=$2 compare "${@:3}"
    fi
}
