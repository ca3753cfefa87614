#!/usr/bin/env bash
# Builds, tests and benchmarks in one call: benchmarks/run.sh PHOTOS
# PHOTOS is an ImageFolder of JPEGs. Needs the test and bench extras, and pybind11.
set -uo pipefail
photos=$(realpath "${1:?give a folder of photos}")
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

python3 setup.py --quiet build_ext --inplace || exit
status=0
python3 -m pytest --quiet -m cuda || status=1
for benchmark in photos kernels small_data long_runs; do
  python3 "benchmarks/$benchmark.py" --data "$photos" || status=1
done
exit $status
