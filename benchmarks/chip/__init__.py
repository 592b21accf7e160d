"""Whole models on the simulated chip."""
