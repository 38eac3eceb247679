TARGET := $(or $(CARGO_TARGET_DIR),target)

# Where set-up puts Helm, and the folders of nft and iptables, which the tests run.
export PATH := /usr/local/lib/seine-lab/bin:$(PATH):/usr/sbin:/sbin

# The lab and the tests need root. Cargo itself never runs under sudo.
ifneq ($(shell id -u),0)
SUDO := sudo
RUNNER := --config "target.'cfg(all())'.runner = ['sudo', '-E', 'env', 'PATH=$(PATH)']"
endif

# Cargo keeps its own count of jobs.
unexport MAKEFLAGS MFLAGS

LINT := cargo
LINTED := --workspace --locked --target-dir $(TARGET)/lint

.PHONY: build demo test test-all run-tests lint dist setup

build: setup
	cargo build --release --locked -p seine -p seine-lab

# Replaces a running lab, so that the tour shows what was just built.
demo: build
	$(SUDO) $(TARGET)/release/seine-lab down
	$(SUDO) $(TARGET)/release/seine-lab up
	$(SUDO) $(TARGET)/release/seine-lab tour

# The tests spend much of their time waiting for a cluster, so the lints run beside them: on one
# core, at the lowest priority, and in a folder whose lock they do not share.
test: export CARGO_INCREMENTAL = 0
test: setup
	cargo fmt --check
	cargo build --workspace --all-targets --locked
	$(MAKE) --jobs=2 run-tests lint LINT='CARGO_BUILD_JOBS=1 nice -n 19 cargo'

# Adds the slow end-to-end tests that `test` reports as ignored.
test-all: export TEST_FLAGS = --include-ignored
test-all: test

# The tests start labs of their own, so a running one is taken down first.
run-tests:
	$(SUDO) $(TARGET)/debug/seine-lab down
	trap '$(SUDO) $(TARGET)/debug/seine-lab down' EXIT; trap 'exit 130' INT TERM; \
	cargo test $(RUNNER) --workspace --locked --no-fail-fast -- $(TEST_FLAGS)

lint:
	$(LINT) clippy $(LINTED) --all-targets -- -D warnings
	$(LINT) check $(LINTED)

dist: build
	scripts/dist $(TARGET)/release

setup:
	@scripts/setup
