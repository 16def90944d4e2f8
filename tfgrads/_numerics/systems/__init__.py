"""Square linear systems, in ops that XLA compiles."""
