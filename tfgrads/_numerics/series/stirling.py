"""Stirling's series for log Γ(a) − ((a − ½) log a − a + ½ log 2π).

The error is less than the first term left out (DLMF §5.11(ii)): 3e-17 at a = 10.
"""

import math

from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Taylor

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# B₂ₖ / (2k (2k − 1)).
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def stirling_series(a: Taylor) -> Taylor:
    """It reaches float64's precision from about a = 10."""
    inverse = 1 / a
    return taylor.polynomial(STIRLING, inverse * inverse) * inverse
