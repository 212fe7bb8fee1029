#!/usr/bin/env bash
# De-duplicates on a SLURM allocation, with one dask worker for each GPU.
#
#   sbatch slurm-dedup.sh GALLERY RUN [options of gpuiris dedup]
#
# GALLERY and RUN must be on storage that every node sees. Whoever can reach a dask scheduler can
# run code as you, so the cluster accepts only a certificate made for this job. Submit the job again
# to go on after a time limit.
#
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
set -euo pipefail
umask 077
gallery=$1 run=$2
shift 2

mkdir -p "$(dirname "$run")"
private=$(mktemp -d "$(realpath "$(dirname "$run")")/.cluster.XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$private"' EXIT
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=gpuiris \
    -keyout "$private/key.pem" -out "$private/cert.pem" 2>/dev/null
cat >"$private/dask.yaml" <<YAML
distributed:
  comm:
    require-encryption: true
    tls:
      ca-file: "$private/cert.pem"
      scheduler: &identity {cert: "$private/cert.pem", key: "$private/key.pem"}
      worker: *identity
      client: *identity
  scheduler: {http: {routes: []}}
  worker: {http: {routes: []}}
  nanny: {pre-spawn-environ: {MALLOC_TRIM_THRESHOLD_: null}}
YAML
export DASK_CONFIG=$private/dask.yaml
export NUMBA_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# Only a job on several nodes listens beyond loopback.
host=127.0.0.1
if [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ]; then host=$(hostname); fi
quiet=(--no-dashboard --dashboard-address 127.0.0.1:0 --scheduler-file "$private/scheduler.json")
dask scheduler --host "$host" --port 0 "${quiet[@]}" &
until [ -s "$private/scheduler.json" ]; do
    kill -0 $!
    sleep 0.2
done
# srun does not inherit --cpus-per-task from sbatch in every version of SLURM.
srun --kill-on-bad-exit=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    dask worker --nthreads 1 --memory-limit 0 "${quiet[@]}" &

address=$(grep -o -m1 'tls://[^"]*' "$private/scheduler.json")
gpuiris dedup "$gallery" -o "$run" --scheduler "$address" --resume "$@"
