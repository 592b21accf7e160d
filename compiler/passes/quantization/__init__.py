"""Keeps quantised regions in integers, by folding Dequantize, an operator and Quantize into integer operators."""
