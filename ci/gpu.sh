#!/usr/bin/env bash
# Benchmarks and checks on a GPU, straight from the checkout, in five parts of under 8 minutes.
#
#   ci/gpu.sh --prepare       on a machine with a network: fetch wheels into gpu-wheels/
#   ci/gpu.sh [--part 1|2|3|4|5] [--only STEP] [--dry-run] [RESULTS_FOLDER]
#
# --dry-run uses the emulated GPU and tiny models. Set PYTHON to choose the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m ci.gpu.run "$@"
