TARGET := $(or $(CARGO_TARGET_DIR),target)

# Where set-up puts Helm, and the folders of nft and iptables, which the tests run.
export PATH := /usr/local/lib/seine-lab/bin:$(PATH):/usr/sbin:/sbin

# The lab and the tests need root. Cargo itself never runs under sudo.
ifneq ($(shell id -u),0)
SUDO := sudo
RUNNER := --config "target.'cfg(all())'.runner = ['sudo', '-E', 'env', 'PATH=$(PATH)']"
endif

.PHONY: build demo test dist setup

build: setup
	cargo build --release --locked -p seine -p seine-lab

# Replaces a running lab, so that the tour shows what was just built.
demo: build
	$(SUDO) $(TARGET)/release/seine-lab down
	$(SUDO) $(TARGET)/release/seine-lab up
	$(SUDO) $(TARGET)/release/seine-lab tour

# The tests start labs of their own, so a running one is taken down first.
test: setup
	cargo fmt --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo check --workspace --locked
	cargo build --workspace --all-targets --locked
	$(SUDO) $(TARGET)/debug/seine-lab down
	trap '$(SUDO) $(TARGET)/debug/seine-lab down' EXIT; trap 'exit 130' INT TERM; \
	cargo test $(RUNNER) --workspace --locked

dist: build
	scripts/dist $(TARGET)/release

setup:
	@scripts/setup
