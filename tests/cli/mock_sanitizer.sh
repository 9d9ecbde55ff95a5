#!/bin/sh
# Stands in for compute-sanitizer: runs the program that follows its options, and prints a summary.
if [ "$1" = --version ]; then
    printf 'NVIDIA (R) Compute Sanitizer\nVersion 2025.3.1.0 (build 1) (public-release)\n'
    exit
fi
while [ "${1#--}" != "$1" ]; do shift 2; done
"$@" || exit
case $MOCK_FAULT in
race) echo "========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)" ;;
detached) ;;
*) echo "========= ERROR SUMMARY: 0 errors" ;;
esac
