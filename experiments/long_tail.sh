# The contestants on long-tailed CIFAR, by name. Arguments after the name are the recipe that all share.

ROWS="cross-entropy oversampling balanced-softmax ldam-drw mixup-drw crt PCNSGD PCNSGD+O"

row() {
    local name=$1 results=$FolderName
    local -x FolderName=$results/$1 Algorithm=SGD
    shift
    case $name in
        cross-entropy)    sweep "$@" ;;
        oversampling)     Algorithm=SGD+O sweep "$@" ;;
        balanced-softmax) sweep "$@" --loss balanced-softmax ;;
        ldam-drw)         sweep "$@" --loss ldam --reweight-from 0.8 ;;
        ldam-drw-sam)     sweep "$@" --loss ldam --reweight-from 0.8 --sam 0.8 ;;
        mixup-drw)        sweep "$@" --mixup 1 --reweight-from 0.8 ;;
        # Second stages, which start from the row cross-entropy.
        crt)              Algorithm=SGD+O sweep "$@" --init-from "$results/cross-entropy" --retrain-head \
                              --steps "$second_stage" --schedule cosine ;;
        tau-norm)         LR=0.1 sweep "$@" --init-from "$results/cross-entropy" --tau-norm 1 --steps 0 ;;
        PCNSGD*)          Algorithm=$name sweep "$@" ;;
        *)                echo "there is no row '$name'; choose from $ROWS ldam-drw-sam tau-norm" >&2 && exit 2 ;;
    esac
}
