#!/usr/bin/env bash
# Usage: run.sh PYTHON VENV BUILD [pytest flags]. Installs vLLM in VENV once, and runs these tests.
set -euo pipefail
python=$1 venv=$2 build=$3
here=$(cd "$(dirname "$0")" && pwd)
# Several processes import vLLM, and each would compile it again.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

wanted=$(cat "$here/requirements.txt" "$0" | cksum)
if [[ $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
    "$python" -m venv "$venv"
    install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
    "${install[@]}" -r "$here/requirements.txt"
    "${install[@]}" --no-deps vllm==0.35.0
    echo "$wanted" >"$venv/installed"
fi
PYTHONPATH=$(realpath "$build")/python "$venv/bin/python" -m pytest "$here" "${@:4}"
