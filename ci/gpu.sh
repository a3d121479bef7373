#!/usr/bin/env bash
# Benchmarks and checks on a GPU, straight from the checkout, in four parts.
#
#   ci/gpu.sh --prepare       on a machine with a network: fetch wheels into gpu-wheels/
#   ci/gpu.sh [--part 1|2|3|4] [--only STEP] [--seconds LIMIT] [--dry-run] [RESULTS_FOLDER]
#
# --dry-run uses the emulated GPU and tiny models. Set PYTHON to choose the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m ci.gpu.run "$@"
