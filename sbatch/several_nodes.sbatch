#!/bin/bash
# Runs a learner rank on each GPU of several nodes, with the collectors on the same nodes.
#   sbatch several_nodes.sbatch CONFIG [more flags of hpcrl run]
#SBATCH --job-name=hpcrl
#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=24G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules and activate hpcrl's environment here.

# With exec, Slurm's signals reach hpcrl, which saves and requeues the job.
exec hpcrl run \
    --set learner.nodes="$SLURM_JOB_NUM_NODES" \
    --set learner.ranks_per_node="$SLURM_NTASKS_PER_NODE" \
    --set collector.count=$((2 * SLURM_JOB_NUM_NODES)) \
    "$@"
