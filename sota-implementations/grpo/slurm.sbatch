#!/bin/bash
# sbatch sota-implementations/grpo/slurm.sbatch [flags of rlkit grpo], from a folder that all nodes share.
#SBATCH --job-name=rlkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS

# A task for each GPU, with the variables that torchrun would set. SLURM's signal then goes straight to the ranks,
# which have all five minutes to finish their step and save it. If one rank fails, the others are ended at once, and
# do not hold their GPUs while they wait for it.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec rlkit grpo "$@"' rlkit \
    --output_dir "runs/job-$SLURM_JOB_ID" --resume true "$@"
status=$?

# 143: stopped by SIGTERM. A requeued job keeps its id, and so its folder.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
