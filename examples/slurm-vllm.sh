#!/usr/bin/env bash
# Serve vLLM on the last node, and train on the others. It takes the server's arguments from SERVE:
#   SERVE="Qwen/Qwen3-30B-A3B --tensor-parallel-size 4 --data-parallel-size 2" \
#       sbatch examples/slurm-vllm.sh qwen3-30b-a3b-grpo
# The config's `out` must be on a file system that the nodes share. Whoever can reach the server's
# port can replace its weights and call its workers, so use this only on a private network.
#SBATCH --job-name=etude
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
sampler=${hosts[-1]} trainers=$((${#hosts[@]} - 1))

VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 \
    srun --nodelist="$sampler" --nodes=1 --ntasks=1 --ntasks-per-node=1 \
    --cpus-per-task=$((SLURM_CPUS_PER_TASK * SLURM_NTASKS_PER_NODE)) \
    vllm serve ${SERVE:?Set SERVE to the arguments of vllm serve.} --host "$sampler" --port 8000 \
    --enable-scale-out --scheduling-policy priority \
    --logprobs-mode processed_logprobs --generation-config vllm --dtype bfloat16 &
server=$!
until curl --silent --fail "http://$sampler:8000/health"; do
    kill -0 $server || exit 1
    sleep 10
done

export MASTER_ADDR=${hosts[0]} MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
end=$(date --date "$(squeue --noheader --job "$SLURM_JOB_ID" --format %e)" +%s)
left=$((end - $(date +%s)))

srun --exclude="$sampler" --nodes=$trainers --ntasks=$((trainers * SLURM_NTASKS_PER_NODE)) \
    --wait=120 --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
    export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_STEP_NUM_NODES))
    exec etude train "$@"' - "$@" "vllm.url=http://$sampler:8000" max_time=$((left * 98 / 100))
status=$?
kill $server

# 75 is "stopped early and resumable".
if [ $status = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
