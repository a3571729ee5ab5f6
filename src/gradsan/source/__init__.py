"""What can be read from source: spans, whose code a file is, suppressions and static flow."""
