"""Times whole vLLM engines, with and without Tilefish."""
