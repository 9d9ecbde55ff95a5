#!/usr/bin/env bash
# Usage: check_install.sh PYTHON wheel|sdist|git [pip flags], where PYTHON has PyTorch.
# Installs the package that way into a new environment, and uses it from outside the checkout.
# If PYTHON has vLLM, the installed plug-in also serves a model.
set -euo pipefail
python=$(realpath --no-symlinks "$(command -v "$1")") way=$2 flags=("${@:3}")
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH LD_LIBRARY_PATH

"$python" "$root/scripts/make_venv.py" "$scratch/venv" test
cd "$scratch"
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

case $way in
wheel)
    pip wheel --no-deps "${flags[@]}" "$root"
    pip install tilefish-*-abi3-*.whl
    ;;
sdist)
    pip install build
    venv/bin/python -m build --sdist --outdir . "$root" >/dev/null
    pip install --no-cache-dir "${flags[@]}" tilefish-*.tar.gz
    ;;
git) pip install "${flags[@]}" "git+file://$root" ;;
*)
    echo "The way is '$way'; expected wheel, sdist or git" >&2
    exit 2
    ;;
esac

cp "$root/examples/quickstart.py" .
venv/bin/python -c 'import sys, tilefish; assert tilefish.__file__.startswith(sys.prefix)'
venv/bin/python quickstart.py
venv/bin/tilefish demo

venv/bin/python -c '
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["tilefish"].load()()'
if "$python" -m pip show --quiet vllm 2>/dev/null; then
    venv/bin/python -m pytest --quiet "$root/tests/vllm/test_models.py::test_window_and_softcap"
else
    echo "Skipped serving a model: $python has no vLLM."
fi
