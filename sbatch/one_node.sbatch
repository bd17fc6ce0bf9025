#!/bin/bash
# Runs one learner on one GPU, with its collectors on the same node.
#   sbatch one_node.sbatch CONFIG [more flags of hpcrl run]
#SBATCH --job-name=hpcrl
#SBATCH --partition=gpu
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate hpcrl's environment here.

# With exec, Slurm's signals reach hpcrl, which saves and requeues the job.
exec hpcrl run --set collector.count=4 "$@"
