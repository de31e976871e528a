PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: fit federation install sensor test test-full test-lowest lint benchmark benchmark-gpu

fit: $(INSTALLED)
	$(BIN)/python -m fedlightning fit --config configs/feddynst_edge.yaml

federation: $(INSTALLED)
	$(BIN)/python -m examples.federation

install: $(INSTALLED)

# The small distribution, with every wheel that it needs. TARGET takes pip's flags for another kind of machine.
SENSOR_PIP := build/sensor/bin/python -m pip --disable-pip-version-check
sensor:
	rm -rf build/sensor dist/sensor sensor/build sensor/*.egg-info
	$(PYTHON) -m venv build/sensor
	$(SENSOR_PIP) wheel --use-pep517 --no-deps --wheel-dir dist/sensor ./sensor
	$(SENSOR_PIP) download --only-binary :all: --constraint constraints.txt $(TARGET) --dest dist/sensor \
		"$$(echo dist/sensor/fedlightning_sensor-*.whl)[tables]"
	rm -rf build/sensor sensor/build sensor/*.egg-info

test: $(INSTALLED) .venv-flower/installed
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow"

test-full: $(INSTALLED) .venv-flower/installed test-lowest
	$(BIN)/python -m pytest -n 2 --dist loadgroup

# Every command and file format, on the lowest versions that pyproject.toml allows.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m pytest @tests/lowest.txt

# mypy and import-linter read the package as a wheel lays it out, through symbolic links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/view && mkdir -p build/view/fedlightning
	ln -s "$(CURDIR)"/fedlightning/* "$(CURDIR)"/datamodules "$(CURDIR)"/callbacks build/view/fedlightning
	cd build/view && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p fedlightning
	cd build/view && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

benchmark: $(INSTALLED) .venv-peers/installed .venv-flower/installed
	$(BIN)/python -m benchmarks.rounds --peer-python .venv-peers/bin/python
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.captures
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.privacy
	$(BIN)/python -m benchmarks.sites $(if $(SITES),--sites "$(SITES)")

# Each piece is meant to take under ten minutes, and can be made alone, as in `make benchmark-gpu-crowd`.
benchmark-gpu: $(addprefix benchmark-gpu-,tests replays privacy edge cic crowd rbtnet)

benchmark-gpu-tests: $(INSTALLED)
	$(BIN)/python -m pytest -n 8 -m cuda -k "not replayed"

benchmark-gpu-replays: $(INSTALLED)
	$(BIN)/python -m pytest -n 8 -m cuda -k replayed

benchmark-gpu-privacy: $(INSTALLED)
	$(BIN)/python -m benchmarks.privacy --accelerator cuda

benchmark-gpu-%: $(INSTALLED) .venv-peers/installed
	$(BIN)/python -m benchmarks.gpu --works $*
	$(BIN)/python -m benchmarks.rounds --peer-python .venv-peers/bin/python --accelerator cuda --workers 4 --peers pfl --works $*

# pfl's own pins conflict with ours, so the peers get an environment of their own, with the same torch and lightning.
.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install pfl==0.6.0 $$(grep -E '^(torch|lightning)==' constraints.txt)
	touch $@

# The tests' oracle for aggregation. Its pins conflict with ours too.
.venv-flower/installed:
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/python -m pip install flwr==1.42.0
	touch $@

.venv-lowest/installed: pyproject.toml tests/floors.py
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python tests/floors.py > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --constraint .venv-lowest/floors.txt --editable . dpkt hypothesis markdown-it-py pytest-xdist zstandard
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
