# Usage: check.sh TILEFISH
# With the model's command: both families pass `tilefish check`, and each planted fault fails it for
# the right reason.
tilefish=$1
if ! nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -qx '9\.0'; then
    echo "skipped: the model needs a GPU of compute capability 9.0"
    exit 77
fi

status=0
"$tilefish" check gemm --device cuda --variant "sm100_t128_r256_fp4;sm120_t128_r128_fp4" || status=1
while read -r family fault k cause; do
    [ "$family" = "#" ] && continue
    if ! said=$(TILEFISH_ARCH=$family TILEFISH_MODEL_FAULT=$fault "$tilefish" check gemm \
        --device cuda --variant auto --dtype nvfp4 --m 40 --n 100 --k "$k" --gated 2>&1) &&
        echo "$said" | grep -qF "$cause"; then
        echo "caught: $family $fault"
    else
        printf 'MISSED: %s %s, which must say "%s":\n%s\n' "$family" "$fault" "$cause" "$said"
        status=1
    fi
done <"$(dirname "$0")/faults.txt"
exit $status
