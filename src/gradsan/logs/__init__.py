"""From a log or a pasted thread to findings: scan, parse, decode, and look for suspects in source."""
