# shellcheck shell=bash
# PythonRunManager.sh --help. Expects its settings, $name and $usage.

print_help() {
    cat <<END
$usage

Trains replicas i1 to i2 of every combination of the settings below, and ends with each method's best scores.
Ctrl-C stops the sweep, and the same command goes on from there.

Give the settings in the environment, or edit them at the top of the script:

  Dataset=CIFAR10 Algorithm="SGD+O PCNSGD+O" LR=auto $name 1 3 --classes horse,deer --steps 2000

END
    printf '  %-13s %-15s %s\n' setting "value now" meaning \
        FolderName "$FolderName" "where the results go" \
        DataFolder "$DataFolder" "where the data are, or get downloaded to" \
        Dataset "$Dataset" "a list of data sets, with spaces between them; empty is Digits for 100 epochs" \
        Architecture "$Architecture" "a list of networks; auto is a perceptron for a table, and else a CNN" \
        Algorithm "$Algorithm" "a list of update rules" \
        LR "$LR" "a list of learning rates; auto searches for each method's best" \
        BS "$BS" "a list of batch sizes, counted over all classes" \
        GF "$GF" "a list of GroupNorm group sizes, in channels; 0 is no GroupNorm" \
        DP "$DP" "a list of dropout probabilities" \
        Imbalance "$Imbalance" "a list of largest ÷ smallest class, or none; empty is 10 for built-in data" \
        Vary "$Vary" 'lists for other options, as in "momentum=0|0.9 schedule=constant|cosine"' \
        Seed "$Seed" "replica i gets Seed + i; if empty, one is drawn and kept in FolderName" \
        Jobs "$Jobs" "how many runs go side by side" \
        PYTHON "$PYTHON" "the interpreter; if empty, one is found or set up"
    cat <<END

options:
  --dry-run     list the runs and which are done, and train nothing
  --list        name all data sets, networks and algorithms
  -h, --help    show this help
Every other option goes to each run. 'python3 MainBlock.py --help' (installed: 'pcngd-run --help') explains them.
END
}
