#!/usr/bin/env bash
# Usage: run.sh BUILD SECONDS [TARGET...]
# Builds the fuzzers with Clang and runs each for SECONDS. BUILD keeps the corpus between runs, each
# target's log, and any input that fails; `BUILD/fuzz_TARGET FILE` repeats that input.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
build=${1:?usage: run.sh BUILD SECONDS [TARGET...]} seconds=${2:?SECONDS is missing}
targets=("${@:3}")
((${#targets[@]})) ||
    targets=(tuning_file attention_planner bsr_planner gemm_planner layer_steps layouts fp8_cache)

cmake -S "$here" -B "$build" -DCMAKE_C_COMPILER="${CLANG:-clang}" -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_C_FLAGS_RELEASE=-O1 >/dev/null
for target in "${targets[@]}"; do
    cmake --build "$build" --target "fuzz_$target" --parallel "${JOBS:-$(nproc)}" >&2
    corpus=$build/corpus/$target log=$build/$target.log
    mkdir -p "$corpus"
    [ "$target" != tuning_file ] || cp "$here/../c/plan/version_1.tuning" "$corpus"
    if ! "$build/fuzz_$target" "$corpus" -seed="${SEED:-1}" -max_total_time="$seconds" \
        -max_len=2048 -len_control=0 -timeout=120 -artifact_prefix="$build/$target-" 2>"$log"; then
        tail -n 60 "$log" >&2
        exit 1
    fi
    echo "$target: $(grep '^Done' "$log")"
done
