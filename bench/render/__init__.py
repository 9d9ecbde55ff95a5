"""The records as Markdown and SVG, for bench/report.py."""
