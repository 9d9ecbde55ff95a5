# Usage: check_gpu.sh TILEFISH
# Runs `tilefish check` on the GPU. The driver's own tool says whether there is one, so that a
# library that fails to find it fails this test.
if ! nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -qE '^([89]|[1-9][0-9])\.'; then
    echo "skipped: nvidia-smi shows no GPU of compute capability 8.0 or later"
    exit 77
fi
exec "$1" check --device cuda
