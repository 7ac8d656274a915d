PYTHON ?= python3
BIN := .venv/bin
BOOTSTRAP := .cache/bootstrap
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt

.PHONY: demo test lint browser bench docs constraints

demo: .venv/installed
	$(BIN)/factorflow train sample --airflow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint browser
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ONLY)

# Only root can install it. Without it the tests of pages skip, or in CI fail.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
		{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null; }

bench: .venv/installed
	$(INSTALL) --group bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

docs: .venv/installed
	$(BIN)/python docs/settings_page.py
	$(BIN)/python docs/api_page.py

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --no-header --no-annotate --all-extras \
		--group dev pyproject.toml -o constraints.txt

.venv/installed: pyproject.toml constraints.txt $(BIN)/uv
	$(INSTALL) -e '.[airflow,hdfs,postgres,s3,sample]' --group dev
	$(BIN)/python -m compileall -q src
	@echo "Compiling the default models' kernels"
	@$(BIN)/python -c "import factorflow as f; ratings = f.read_ratings('sample'); \
		[f.evaluate(f.fit(a, items='sample'), b) for a, b in (ratings.split(), ratings.split(by='time'))]"
	touch $@

# Any Python can install uv, which finds or downloads the one in .python-version: the newest that Airflow runs on.
$(BIN)/uv: .python-version
	$(PYTHON) -m venv --clear $(BOOTSTRAP)
	$(BOOTSTRAP)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(BOOTSTRAP)/bin/uv venv --quiet --clear --seed .venv
	$(BOOTSTRAP)/bin/uv pip install --quiet --python $(BIN)/python uv
	touch $@
