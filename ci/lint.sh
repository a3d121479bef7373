#!/usr/bin/env bash
# ruff on all code; mypy and import-linter on the source. Every check runs, whichever fails.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/.venv/bin
status=0

cd "$root"
"$bin/ruff" check . || status=1
"$bin/ruff" format --check . || status=1
"$bin/mypy" || status=1
"$bin/lint-imports" --no-cache || status=1
exit $status
