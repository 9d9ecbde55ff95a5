#!/usr/bin/env bash
# Usage: check_install.sh PYTHON [pip flags], where PYTHON has PyTorch.
# Installs the package into a new environment, and uses it from outside the checkout.
set -euo pipefail
python=$1
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

"$python" "$root/scripts/make_venv.py" "$scratch/venv" test
"$scratch/venv/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}" "$root"

cd "$scratch"
cp "$root/examples/quickstart.py" .
venv/bin/python -c 'import sys, tilefish; assert tilefish.__file__.startswith(sys.prefix)'
CUDA_VISIBLE_DEVICES= venv/bin/python quickstart.py
venv/bin/tilefish info
