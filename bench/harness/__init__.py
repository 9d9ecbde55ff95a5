"""Times, verifies and records the rows of bench/suites."""
