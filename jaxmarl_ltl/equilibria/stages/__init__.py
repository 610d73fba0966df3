"""The best equilibria of many one-shot games at once, on the host and in float64."""
