#!/usr/bin/env bash
# Train on several nodes, in as many jobs as it takes:  sbatch examples/slurm.sh my.toml steps=2000
# The config's `out` must be on a file system that the nodes share.
# --mem=0 asks for all of each node's memory.
#SBATCH --job-name=etude
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
# The nodes connect through gloo as well as NCCL. If they cannot, name the network for both:
# export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0
end=$(date --date "$(squeue --noheader --job "$SLURM_JOB_ID" --format %e)" +%s)
left=$((end - $(date +%s)))

# One task a GPU, not torchrun, which would turn etude's exit status into 1.
srun --wait=120 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    exec etude train "$@"' - "$@" max_time=$((left * 98 / 100))
status=$?

# 75 is "stopped early and resumable". Slurm itself requeues a job that it pre-empts.
if [ $status = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
