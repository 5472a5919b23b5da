# Each target installs what it lacks. tests/lab/README.md has the details.
#   make test ARGS='-k gateway'     passes arguments on; so do test-kernel, check, demo, bench and soak
#   make test PYTHON=python3.13     uses that interpreter, in a virtual environment of its own

ifdef PYTHON
VENV := .venv-$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
else
VENV := .venv
endif
SETUP := scripts/setup $(VENV) $(or $(PYTHON),python3)

.PHONY: setup test test-kernel lint check demo bench soak manifests lock clean
.NOTPARALLEL:

setup:
	@$(SETUP) all

test: setup
	@scripts/test $(VENV)/bin/python $(ARGS)

test-kernel:
	@$(SETUP) kernel
	@scripts/as-root $(VENV)/bin/python -m tests.lab.qemu $(ARGS)

lint:
	@$(SETUP) lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict
	$(VENV)/bin/lint-imports

check: lint
	$(VENV)/bin/pytest -q tests/unit $(ARGS)

demo:
	@$(SETUP) demo
	@scripts/as-root $(VENV)/bin/python -m tests.lab.demo $(ARGS)

bench:
	@$(SETUP) measure
	@scripts/as-root $(VENV)/bin/python -m benchmarks $(ARGS)

soak:
	@$(SETUP) measure
	@scripts/as-root $(VENV)/bin/python -m tests.soak $(ARGS)

# Writes the kustomize parts and the examples from the chart.
manifests:
	@$(SETUP) manifests
	$(VENV)/bin/python scripts/generate_manifests.py

# Pins the image's Python packages. ARGS=--upgrade moves those that are pinned already.
lock:
	@test -x .lab/uv/bin/uv || { python3 -m venv .lab/uv && .lab/uv/bin/pip install --quiet uv; }
	echo 'setuptools>=68' | .lab/uv/bin/uv pip compile setup.cfg - --quiet --generate-hashes --no-annotate \
		--python-version 3.11 --python-platform linux --custom-compile-command 'make lock' \
		--output-file requirements.lock $(ARGS)

clean:
	rm -rf .venv .venv-* .lab build dist *.egg-info .*_cache .hypothesis
	find . -name __pycache__ -prune -exec rm -rf {} +
