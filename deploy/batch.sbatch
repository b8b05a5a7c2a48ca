#!/usr/bin/env bash
# Renders a batch as a Slurm array: sbatch [--array=0-15] batch.sbatch JOBS OUT_DIR [FLAGS...]
#
# Each task takes its shard from the array, and all share OUT_DIR. Submit it again to render whatever is missing.
# FLUXCORE_BIN is the binary, if it is not on PATH.
#SBATCH --job-name=fluxcore
#SBATCH --array=0-3
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=48G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --output=fluxcore-%A_%a.log
#SBATCH --open-mode=append
set -euo pipefail

if [ $# -lt 2 ]; then
    echo "usage: sbatch batch.sbatch JOBS OUT_DIR [FLAGS...]" >&2
    exit 2
fi
# A node whose GPU is missing must fail, and not spend its hours on the CPU.
export FLUXCORE_DEVICE=${FLUXCORE_DEVICE:-cuda}
exec "${FLUXCORE_BIN:-fluxcore}" batch "$1" --out-dir "$2" "${@:3}"
