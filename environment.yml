# Spot has no wheel, so it comes from conda-forge; pip installs the rest (see the Makefile).
name: jaxmarl-ltl
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - spot>=2.14
