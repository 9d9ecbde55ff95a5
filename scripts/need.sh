#!/usr/bin/env bash
# Usage: need.sh NEED...
# Makes sure that system packages are there. Root installs the missing ones; anyone else gets the
# line that does. It probes for what a package provides, so copies from elsewhere count.
set -euo pipefail

python=${PYTHON:-python3}

has() { command -v "$1" >/dev/null; }
compiles() { echo "#include <$1>" | "${CC:-cc}" -E -x c - >/dev/null 2>&1; }

present() {
    case $1 in
    compiler) compiles stdio.h && compiles omp.h && { ! has nvcc || has g++; } ;;
    cmocka) compiles cmocka.h ;;
    python)
        "$python" - >/dev/null 2>&1 <<'EOF'
import importlib.util, os, sysconfig
assert os.path.exists(sysconfig.get_path("include") + "/Python.h")
assert importlib.util.find_spec("ensurepip") or all(map(importlib.util.find_spec, ["pip", "torch"]))
EOF
        ;;
    clang-tidy) # It reads Clang's own omp.h, which comes in another package.
        has clang-tidy &&
            clang-tidy --checks='-*,misc-misplaced-const' --quiet /dev/null \
                -- -x c -include omp.h >/dev/null 2>&1
        ;;
    libfuzzer)
        echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
            clang -fopenmp -fsanitize=fuzzer,address -x c - -o /dev/null >/dev/null 2>&1
        ;;
    *) has "$1" ;;
    esac
}

packages_for() {
    case $manager:$1 in
    apt:compiler) echo build-essential ;;
    apt:c++) echo g++ ;;
    apt:cmocka) echo libcmocka-dev ;;
    apt:python) echo python3-dev python3-venv ;;
    apt:clang-tidy) echo clang-tidy libomp-dev ;;
    apt:libfuzzer) echo clang libclang-rt-dev libomp-dev ;;
    dnf:libfuzzer) echo clang compiler-rt libomp-devel ;;
    dnf:compiler) echo gcc gcc-c++ ;;
    dnf:c++) echo gcc-c++ ;;
    dnf:pkg-config) echo pkgconf-pkg-config ;;
    dnf:cmocka) echo libcmocka-devel ;;
    dnf:python) echo python3-devel ;;
    dnf:clang-*) echo clang-tools-extra libomp-devel ;;
    *) echo "$1" ;;
    esac
}

missing=()
for need in "$@"; do present "$need" || missing+=("$need"); done
((${#missing[@]})) || exit 0

if has apt-get; then
    manager=apt
elif has dnf; then
    manager=dnf
else
    echo "Missing: ${missing[*]}. Install with this system's package manager." >&2
    exit 1
fi
packages=$(for need in "${missing[@]}"; do packages_for "$need"; done | xargs)

if [ $manager = apt ]; then
    line="sudo apt-get update && sudo apt-get install -y $packages"
else
    line="sudo dnf install -y $packages"
fi

if [ "$(id -u)" = 0 ]; then
    line=${line//sudo /}
    echo "Installing $packages"
    DEBIAN_FRONTEND=noninteractive sh -c "$line" || true
    still=()
    for need in "${missing[@]}"; do present "$need" || still+=("$need"); done
    ((${#still[@]})) || exit 0
    missing=("${still[@]}")
fi
printf 'Missing: %s. To install, run:\n\n    %s\n\n' "${missing[*]}" "$line" >&2
exit 1
