# The contestants on domains. Each gets three values of its own setting, if it has one, and a search of the rate at each.

use_pacs_features() {
    local features=$FolderName/pacs.npz
    [ -e "$features" ] || python_module experiments.pacs_features "$DataFolder" "$features"
    export Dataset=Arrays DataFolder=$features Architecture=MLP:128
}

each_domain() {  # of Colored MNIST: one training domain or two, equally many examples
    [[ $1 = *,* ]] && echo 20000 || echo 40000
}

contest() {  # TRAIN_DOMAINS [the recipe that all share]; expects $steps and $penalties
    local train=$1 warmup=$((steps / 4))
    local -x LR=auto:${first_rate:-0.003}
    set -- --train-domains "$@" --optimizer adam --steps "$steps" \
        --measurements 0 --even-measurements 8 --gradient-sample 0
    Algorithm=ERM                                        sweep "$@"
    Algorithm=PCNSGD+O                                   sweep "$@" --group-by class+domain
    Algorithm=IRM      Vary="irm-weight=$penalties"      sweep "$@" --irm-warmup $warmup
    Algorithm=Mixup    Vary="mixup-alpha=0.2|1|5"        sweep "$@"
    [[ $train = *,* ]] || return 0  # with one training domain, the others are ERM
    Algorithm=VREx     Vary="vrex-weight=$penalties"     sweep "$@" --vrex-warmup $warmup
    Algorithm=GroupDRO Vary="dro-rate=0.01|0.1|1"        sweep "$@"
    Algorithm=DANN     Vary="dann-weight=0.03|0.3|3"     sweep "$@" --dann-ramp $warmup
    Algorithm=CORAL    Vary="coral-weight=0.1|1|10"      sweep "$@"
}
