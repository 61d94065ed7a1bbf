"""MindSpore Lite's division of a convolution between devices, in a ratio.

Inputs are NHWC, and weights are [COUT, KH, KW, CIN].
"""
