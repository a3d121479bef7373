#!/usr/bin/env bash
# Runs the quick tests of the last commit with the oldest dependencies that pyproject.toml allows.
# What those need in turn is as new as it can be, as it is for a user who holds one package back.
#
#   ci/oldest.sh FOLDER [PYTEST_ARGUMENTS]
#
# FOLDER gets a copy of the source and a virtual environment, about 7 GB, which a rerun reuses.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mkdir -p "${1:?usage: ci/oldest.sh FOLDER [PYTEST_ARGUMENTS]}" && cd "$1" && pwd)
shift

# A copy, because an install builds the kernels into the source tree.
rm -rf "$work/ferrule-source"
git -C "$root" archive --prefix=ferrule-source/ HEAD | tar -x -C "$work"
cd "$work/ferrule-source"

export VIRTUAL_ENV=$work/venv
bin=$VIRTUAL_ENV/bin
if [[ ! -x $bin/uv ]]; then
    "${PYTHON:-python3}" -m venv "$VIRTUAL_ENV"
    "$bin/pip" install --quiet uv
fi

# Pinned, so that a floor which another package rules out fails here instead of going untested.
"$bin/python" - >oldest.txt <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    print("\n".join(tomllib.load(file)["project"]["dependencies"]).replace(">=", "=="))
PYTHON
"$bin/uv" pip install --constraint oldest.txt --editable '.[dev]' --editable plugins/ferrule-jax
# The flex plugin asks for a newer torch than Ferrule does.
OMP_NUM_THREADS=1 "$bin/pytest" -m 'not slow' --ignore tests/plugins/test_flex.py -k 'not flex' "$@"
