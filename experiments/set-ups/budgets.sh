# How the rules are compared on each of the authors' set-ups. On a CPU, Rules="SGD SGD+O" runs only those.

# shellcheck source=experiments/study.sh
. "$(dirname -- "${BASH_SOURCE[0]}")/../study.sh"

cheap_measures=(--train-sample 1000 --gradient-sample 0)

# search_each "RULE:RATE ..." [options]: searches each rule's rate, starting from the one that is known for it.
search_each() {
    local pair
    for pair in $1; do
        if [[ " ${Rules:-${pair%:*}} " = *" ${pair%:*} "* ]]; then
            Algorithm=${pair%:*} search_from "${pair#*:}" "${@:2}"
        fi
    done
}

# compare "RULE:RATE ..." [the options that make the data]. No rates are known for the GPU's networks.
compare() {
    local known_rates=$1
    shift
    if [ "$size" = cpu ]; then
        search_each "$known_rates" --steps 2000 --measurements 16 --even-measurements 8 "${cheap_measures[@]}" "$@"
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
