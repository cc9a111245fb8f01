# Python 3.13 is the newest that TFX supports, and its wheels need glibc 2.39. Older systems get Python 3.11.
GLIBC_MINOR := $(shell getconf GNU_LIBC_VERSION | cut -d. -f2)
PYTHON ?= $(shell [ "$(GLIBC_MINOR)" -ge 39 ] && echo 3.13 || echo 3.11)
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8 --dist loadfile
BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup demo test unit coverage lint lock bench long-test cluster-test kubeflow-test

setup: $(READY)

# Any Python can install uv, which then finds or downloads the one that TFX needs.
$(BIN)/uv:
	python3 -m venv .venv/bootstrap
	.venv/bootstrap/bin/pip install --quiet uv
	.venv/bootstrap/bin/uv venv --quiet --allow-existing --no-project --python $(PYTHON) .venv
	ln -sf ../bootstrap/bin/uv $@

# The lock is already resolved, and overrides pins (see [tool.uv] in pyproject.toml): hence --no-deps.
$(READY): requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps -r requirements.lock -e .
	touch $@

demo: setup
	$(BIN)/visiongate run

test: setup
	$(BIN)/pytest $(PYTEST_ARGS)

unit: setup
	$(BIN)/pytest $(PYTEST_ARGS) --ignore tests/e2e --ignore tests/stored

coverage: export COVERAGE_FILE = $(CURDIR)/.venv/coverage/data
coverage: setup
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest $(PYTEST_ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --skip-covered

long-test: setup
	$(BIN)/pytest tests/long/test_engines.py tests/long/test_vgg.py tests/long/test_backbones.py

# Needs root on Debian, and micromamba.
cluster-test: setup
	apt-get update -qq && apt-get install -y -qq --no-install-recommends \
		buildah debootstrap mariadb-server-core mariadb-client-core openssl
	test -d .venv/cluster || micromamba create -qy -p $(CURDIR)/.venv/cluster -c conda-forge \
		kubernetes-server kubernetes-client etcd minio-server
	PATH="$$PATH:$(CURDIR)/.venv/cluster/bin" $(BIN)/pytest tests/long/test_cluster.py tests/long/test_buckets.py \
		tests/long/test_dask.py

# Needs kubectl, KF_PIPELINES_ENDPOINT, KFP_NAMESPACE and VISIONGATE_IMAGE.
kubeflow-test: setup
	$(BIN)/pytest tests/long/test_kubeflow.py -rP

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --all-extras --universal --python-version 3.11 --no-annotate --upgrade \
		--custom-compile-command "make lock" --output-file requirements.lock
