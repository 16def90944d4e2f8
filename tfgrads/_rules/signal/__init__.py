"""Rules for Fourier transforms and decoders."""
