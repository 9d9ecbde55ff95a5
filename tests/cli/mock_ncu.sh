#!/bin/sh
# Stands in for ncu: runs the target, and prints a table in the form of ncu 2025.3's raw page, with
# a column for each metric asked for. MOCK_FAULT makes it go wrong.
while [ "${1#--}" != "$1" ]; do
    [ "$1" = --metrics ] && metrics=$(echo "$2" | tr , '\n' | sort)
    [ "$1" = --csv ] || shift
    shift
done
echo "==PROF== Connected to process 1 ($1)"
[ "$("$@")" = "$(printf 'profiler on\nprofiler off')" ] || exit 9

unit=ns
case $MOCK_FAULT in
denied) echo "==ERROR== ERR_NVGPUCTRPERM - no permission" && exit 1 ;;
garbage) printf '"ID",\0"\377\n"\n""",,\n' && exit 0 ;;
empty) echo "==WARNING== No kernels were profiled." && exit 0 ;;
killed) kill -9 $$ ;;
scaled) unit=us ;;
esac

# The cells before the metrics; the duration, tensor, DRAM and SM cells; and every other cell.
row() {
    printf '%s' "$1"
    for metric in $metrics; do
        case $metric in
        gpu__time_duration.*) cell=$2 ;;
        sm__pipe_tensor_*) cell=$3 ;;
        gpu__dram_*) cell=$4 ;;
        sm__throughput.*) cell=$5 ;;
        *) cell=$6 ;;
        esac
        printf ',"%s"' "$cell"
    done
    echo
}

printf '"ID","Kernel Name","Block Size"'
for metric in $metrics; do printf ',"%s"' "$metric"; done
echo
row '"","",""' "$unit" % % % ""
row '"0","stage(""a"", b)","(128, 1, 1)"' 2,500 0 71.5 10 n/a
row '"1","product","(384, 1, 1)"' 60,000,000,000 84.14 56.59 84.14 12
row '"2","join","(128, 1, 1)"' 1000 0 3 8 0.25
