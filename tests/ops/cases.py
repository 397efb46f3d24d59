import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays


def floats(shape, low=-4.0, high=4.0):
    elements = st.floats(low, high, width=32, allow_subnormal=False)
    return arrays(np.float32, shape, elements=elements, fill=st.nothing())


def flags(shape):
    return arrays(bool, shape, fill=st.nothing())
