#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:10:00
# usage: sbatch examples/jacobi.sbatch target/release/examples/jacobi
set -euo pipefail

# Steps inherit this, unless the cluster's PropagateResourceLimits says otherwise.
ulimit -l "$(ulimit -H -l)"
# A rank that waits this long says for what, in the job's output.
export MATCHWIRE_STALL=5min

srun --mpi=pmi2 --kill-on-bad-exit "$1" 1024 100
