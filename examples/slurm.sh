#!/bin/bash
# A run that outlasts its allocation:
#
#     sbatch examples/slurm.sh OUT --model NAME --data STORE --shard
#
# OUT is a folder that all nodes share. Five minutes before the time limit, Slurm signals torchrun, which hands the
# signal on. padless saves and exits with 138, and the job is queued again until the run has finished.
# That takes the place of --time-limit.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

out=$1
shift
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
newest() { ls -v "$out/checkpoints" 2>/dev/null | tail -n 1; }
before=$(newest)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" --max-restarts 3 \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 280 \
    -m padless train --out "$out" "$@"
status=$?

# While a finished run is extended, OUT/model is the shorter run's, so the status decides.
[ "$status" = 0 ] && [ -d "$out/model" ] && exit 0
# Without a new checkpoint, the next attempt would only fail in the same way.
[ "$(newest)" != "$before" ] && scontrol requeue "$SLURM_JOB_ID"
exit 1
