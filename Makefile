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

TEST := cargo test $(RUNNER) --workspace --locked --no-fail-fast
# `--all-targets` leaves out those that `cargo test` does not run by itself, even if they are named.
ON_REQUEST := --test userspace --test module --test upgrade
LINT := cargo
LINTED := --workspace --locked --target-dir $(TARGET)/lint

.PHONY: build demo test test-all test-ovs test-kernel test-upgrade test-chaos-checks run-tests lint lint-and-sample dist setup

build: setup
	cargo build --release --locked -p seine -p seine-lab

# Replaces a running lab, so that the tour shows what was just built.
demo: build
	$(SUDO) $(TARGET)/release/seine-lab down
	$(SUDO) $(TARGET)/release/seine-lab up
	$(SUDO) $(TARGET)/release/seine-lab tour

# The tests spend much of their time waiting for a cluster, so the lints run beside them: on one
# core, at the lowest priority, and in a folder whose lock they do not share. The samples of
# `test-ovs` and `test-kernel` follow them.
test: export CARGO_INCREMENTAL = 0
test: setup
	cargo fmt --check
	for file in e2e/patches/*; do patch --quiet --dry-run --fuzz 0 --strip 1 <$$file || exit; done
	cargo build --workspace --all-targets --locked
	$(MAKE) --jobs=2 run-tests lint-and-sample LINT='CARGO_BUILD_JOBS=1 nice -n 19 cargo'

# Adds the slow end-to-end tests and the benchmarks' trial, which `test` reports as ignored.
test-all: test
	$(call with_labs,$(TEST) --test e2e --test benchmarks -- --ignored)

# All that `test` runs a sample of on Open vSwitch's userspace datapath.
test-ovs: setup
	cargo build --workspace --all-targets --locked
	$(TEST) --test userspace
	$(call with_labs,SEINE_DATAPATH=ovs $(TEST) --test e2e -- --include-ignored)

# The same for the oldest kernel, under QEMU. With `-j2`, two run at a time.
KERNEL_RUNS := kernel-ebpf-vxlan kernel-ebpf-geneve kernel-ovs-vxlan kernel-ovs-geneve
.PHONY: $(KERNEL_RUNS)
test-kernel: $(KERNEL_RUNS)
$(KERNEL_RUNS): kernel-%: setup
	scripts/kernel/suite $(subst -, ,$*) $(KERNEL_TESTS)

# From the commit FROM to the working tree and back. LAYOUT gives that commit's maps another layout.
FROM := HEAD
LAYOUT := e2e/patches/layout.patch
test-upgrade: setup
	cargo build --workspace --all-targets --locked
	other=$$(scripts/variant $(FROM) $(LAYOUT)) && \
	$(call with_labs,SEINE_OTHER_BUILD=$$other $(if $(LAYOUT),SEINE_OTHER_LAYOUT=1) $(TEST) --test upgrade -- --nocapture)

# Shows that each check of `seine-lab chaos` fails on a build that is broken on purpose.
test-chaos-checks: setup
	broken=$$(scripts/variant . e2e/patches/sabotage.patch) && $(SUDO) scripts/sabotage $$broken/seine-lab $(ONLY)

# The tests start labs of their own, so a running one is taken down first.
DOWN := $(SUDO) $(TARGET)/debug/seine-lab down
with_labs = $(DOWN) && trap '$(DOWN)' EXIT && trap 'exit 130' INT TERM && $(1)

OVS_SAMPLE := common:: beside_ebpf::the_tunnel policy_reference:: policy_counters::a_logged \
	policy_reject::sockets egress_capture::a_pod_leaves steering_paths::each_client affinity::a_client_keeps \
	watching::a_watcher_sees_each

run-tests:
	$(call with_labs,$(TEST))

lint-and-sample: lint
	$(TEST) --test userspace -- --test-threads 1 $(OVS_SAMPLE)
	scripts/kernel/suite ebpf geneve tunnels::geneve
	scripts/kernel/suite ovs geneve tunnels::geneve

lint:
	$(LINT) clippy $(LINTED) --all-targets -- -D warnings
	$(LINT) clippy $(LINTED) $(ON_REQUEST) -- -D warnings
	$(LINT) check $(LINTED)

dist: build
	scripts/dist $(TARGET)/release

setup:
	@scripts/setup
