#!/bin/bash
# Starts one run for each seed, two at a time. FOLDER is then a sweep for `hpcrl status` and `hpcrl plot`.
#   sbatch seeds.sbatch CONFIG FOLDER [more flags of hpcrl run]
#SBATCH --job-name=hpcrl
#SBATCH --partition=gpu
#SBATCH --array=0-4%2
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate hpcrl's environment here.

# With exec, Slurm's signals reach hpcrl, which saves and requeues the job.
exec hpcrl run "$1" --run-dir "$2/seed=$SLURM_ARRAY_TASK_ID" --set seed="$SLURM_ARRAY_TASK_ID" "${@:3}"
