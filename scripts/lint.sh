#!/usr/bin/env bash
# Usage: lint.sh BUILD PYTHON JOBS, where BUILD is configured with the tests and the extension.
# Runs every linter, even after one has failed.
set -uo pipefail
build=$1 python=$2 jobs=$3
python_sources=(bench examples python scripts)
failed=()

step() {
    echo "== $1"
    "${@:2}" || failed+=("$1")
}

sources() {
    find bench cli examples include python src tests -type f -regextype egrep -regex "$1" | sort
}

format_c() { sources '.*\.(c|h|cu|cuh)' | xargs clang-format --dry-run --Werror; }

tidy_c() {
    local skip='^$'
    if ! grep -q 'src/cuda/driver\.c' "$build/compile_commands.json"; then
        skip='^src/cuda/(driver|device|launch|memory)\.c$|^tests/(c/fake|c/driver|model)/'
        echo "No CUDA toolkit: skipping the files that include cuda.h." >&2
    fi
    # A file that this build leaves out takes its flags from a neighbour. Each gets a process of its
    # own, since the analyser's va_list check misfires from the second file on.
    sources '.*\.c' | grep -Ev "$skip" |
        xargs -P "$jobs" -n 1 clang-tidy -p "$build" --quiet --extra-arg=-I"$PWD/include" 2>&1 |
        sed -E '/^[0-9]+ warnings? generated\.$/d'
}

step clang-format format_c
step clang-tidy tidy_c
step layers "$python" scripts/check_layers.py
step "ruff check" "$python" -m ruff check "${python_sources[@]}" tests
step "ruff format" "$python" -m ruff format --check "${python_sources[@]}" tests
step mypy "$python" -m mypy "${python_sources[@]}"
step "measured tables" "$python" bench/report.py --check

if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
