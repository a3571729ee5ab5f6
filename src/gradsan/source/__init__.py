"""What can be read without PyTorch: files, notebooks, syntax, the table of ops, and the wording of errors."""
