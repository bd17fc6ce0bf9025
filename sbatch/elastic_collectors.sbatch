#!/bin/bash
# Runs a learner on a GPU node. hpcrl queues the collectors on a CPU partition, and ends them with the run.
#   sbatch elastic_collectors.sbatch CONFIG [more flags of hpcrl run]
#SBATCH --job-name=hpcrl
#SBATCH --partition=gpu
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
exec hpcrl run --collector-partition cpu --set collector.count=8 "$@"
