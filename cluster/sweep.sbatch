#!/usr/bin/env bash
# A sweep as a Slurm array, one replica to a task. From the checkout:
#
#   Dataset=CIFAR10 LR="0.1 0.01" sbatch --array=1-5 cluster/sweep.sbatch --epochs 100
#
# Run ./PythonRunManager.sh once on the login node first, or set PYTHON, so that the tasks do not
# all install at once. At the time limit, runs save their step; submit again to go on.
# The runs ask for CUDA, so a task that gets no usable GPU stops at once, and does not train on the CPU.
#
#SBATCH --job-name=pcngd
#SBATCH --array=1-3
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue

exec "$SLURM_SUBMIT_DIR/PythonRunManager.sh" "$SLURM_ARRAY_TASK_ID" "$SLURM_ARRAY_TASK_ID" --device cuda "$@"
