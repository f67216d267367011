"""For `mesh run`. Their folder comes first on the path, where bench/kernels.py would hide a package."""
