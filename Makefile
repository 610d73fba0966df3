# `make demo` and `make test` build the environment in .venv on first use.
# CONDA= (empty) forces a plain venv, which has no Spot.
VENV ?= .venv
PYTHON ?= python3
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool) 2>/dev/null)))
BIN := $(VENV)/bin

.PHONY: demo test lint bench gallery install

demo: install
	$(BIN)/jaxmarl-ltl run coins

test: install
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/jaxmarl-ltl bench

GALLERY := coins stag_hunt pursuit/capture_3 territory/claim_4 harvest chemistry gift_refinements
SAFETY_GALLERY := car_platoon connector flatland foraging pressure_plate rware cooking_zoo
gallery: install
	for task in $(GALLERY); do \
		$(BIN)/jaxmarl-ltl render $$task --policy scripted --steps 70 \
			--out docs/gallery/$${task%%/*}.gif || exit; \
	done
	for task in $(SAFETY_GALLERY); do \
		$(BIN)/jaxmarl-ltl render $$task --steps 40 --out docs/gallery/$$task.gif || exit; \
	done
	$(BIN)/jaxmarl-ltl render crossing --steps 30 --set num_agents=4 --set size=8 \
		--out docs/gallery/crossing.gif

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,bench,storm,tensorboard,z3]'
	touch $@

$(BIN)/python:
ifeq ($(CONDA),)
	$(PYTHON) -m venv $(VENV)
else
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
		"$(CONDA)" env create --quiet --prefix "$(abspath $(VENV))" --file environment.yml
endif
