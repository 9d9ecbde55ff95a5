# Usage: check_gpu.sh TILEFISH
# Runs `tilefish check` on the GPU. The driver's own tool says whether there is one, so that a
# library that fails to find it fails this test.
if ! nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -qE '^([89]|[1-9][0-9])\.'; then
    echo "skipped: nvidia-smi shows no GPU of compute capability 8.0 or later"
    exit 77
fi

# The strongest key's value is 0 here, and the next key weighs 2^-112, which may be lost.
"$1" check attention --batch 2 --heads 3 --seq-q 250 --seq-k 250 --dim 48 --kv-heads 3 --dtype bf16 \
    --kv-dtype e4m3 --scales one --nan-neighbour 1 --layout heads-first --data large --device cuda \
    --seed 748898 --variant sm80_d64_q64_k64_widening || exit
exec "$1" check --device cuda
