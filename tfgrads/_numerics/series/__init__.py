"""Series, quadrature and polynomials, which the special functions are made of."""
