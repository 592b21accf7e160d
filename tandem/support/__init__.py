"""Plumbing that knows nothing of tensors: files, progress bars, transactions and bounded caches."""
