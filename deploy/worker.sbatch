#!/bin/bash
# A preemptible gradserve worker. Put its settings in a file that only you can read, one NAME=value to a line, and:
#   sbatch --partition=PREEMPTIBLE --gres=gpu:8 --array=1-4 deploy/worker.sbatch ~/worker.env
#SBATCH --job-name=gradserve-worker
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Time for long jobs to save their state and hand over before the allocation ends.
#SBATCH --signal=TERM@300
set -euo pipefail

# Not `source`, in which the & and ; of an address would be the shell's.
while IFS= read -r line || [[ -n $line ]]; do
    [[ -z $line || $line == \#* ]] || export "${line?}"
done <"${1:?give the file of settings, with GRADSERVE_REDIS_URL and GRADSERVE_BLOB_URL}"

# The node's own disk, and not a home that all nodes share.
export GRADSERVE_CACHE_DIR="${GRADSERVE_CACHE_DIR:-${TMPDIR:-/tmp}/gradserve-cache-$UID}"

# Slurm warns only a job's steps, so the worker must be one. Some versions do not pass the cores on by themselves.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" gradserve worker
