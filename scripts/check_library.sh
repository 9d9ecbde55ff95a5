#!/usr/bin/env bash
# Usage: check_library.sh LIBRARY
# The library stays under 25 MB, and exports the header's functions and nothing else.
set -euo pipefail
library=$1
header=$(dirname "$0")/../include/tilefish.h

bytes=$(stat -L -c %s "$library")
if ((bytes >= 25000000)); then
    echo "$library has $bytes bytes; the limit is 25 MB" >&2
    exit 1
fi

declared=$(grep '^TLF_API' "$header" | grep -oE 'tlf_[a-z0-9_]+\(' | tr -d '(' | sort)
exported=$(nm -D --defined-only "$library" | awk '{print $NF}' | sort)
if ! diff --label declared --label exported -U0 <(echo "$declared") <(echo "$exported") >&2; then
    echo "$library does not export exactly what tilefish.h declares" >&2
    exit 1
fi
echo "$library: $bytes bytes, $(wc -l <<<"$exported") exports, all from tilefish.h"
