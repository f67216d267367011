#!/bin/bash
# Train a job file or a script with a peer for each task. The arguments are those of `mesh run`:
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 deploy/train.sbatch job.toml --device cuda --out runs/job
#
# `mesh` must be on the PATH, and every node must see the job, its data and --out.
#SBATCH --job-name=mesh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

# Some releases of srun do not inherit this from sbatch.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# After a requeue on another number of nodes, SLURM_NTASKS may still be the first count.
srun --ntasks=$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE)) mesh run --cluster slurm "$@"
status=$?

# Slurm itself requeues after a preemption or a node's failure. This adds a task that was killed, but not by
# the SIGTERM of scancel or of the time limit.
if ((status > 128 && status != 143 && ${SLURM_RESTART_COUNT:-0} < ${MESH_REQUEUES:-3})); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
