#!/usr/bin/env bash
# Builds the NEON kernels on an x86 machine, and runs the CPU op tests on them under qemu-user.
#
#   ci/neon.sh ARM_PYTHON
#
# Needs Debian's qemu-user and g++-aarch64-linux-gnu. ARM_PYTHON is an aarch64 interpreter that can
# import Ferrule's dependencies, pytest and hypothesis.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git -C "$root" ls-files -z | (cd "$root" && xargs -0 cp -P --parents -t "$work")
cd "$work"
flags=$(sed -n 's/^FLAGS +\?= //p' setup.py | tr -d '[],"')
build() { aarch64-linux-gnu-g++ -shared -fPIC $flags "${@:2}" backends/cpu/native/*.cpp -o "$1"; }
build backends/cpu/_native_neon.so
build backends/cpu/_native_baseline.so -DFERRULE_BASELINE

mkdir site
python3 -c 'from ci.gpu.offline_install import Path, expose_checkout; expose_checkout(Path("site"))'
PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} qemu-aarch64 -L /usr/aarch64-linux-gnu "$1" \
    -m pytest -v -p no:cacheprovider -p no:tests.support.shared_servers \
    tests/backends/cpu/test_*kernels.py -k neon
