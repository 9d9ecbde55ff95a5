#!/bin/sh
# Runs the stress tests: see docs/stress.md, or --help. PYTHON names an interpreter with PyTorch.
exec "${PYTHON:-python3}" "$(dirname "$0")/stress.py" "$@"
