"""Questions in PRISM's property language. Storm parses them, and our own solvers answer."""
