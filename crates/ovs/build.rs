//! Compiles the C in `bpf/`, and generates the Rust skeleton that embeds it.

use std::env;
use std::error::Error;
use std::path::PathBuf;

use libbpf_cargo::SkeletonBuilder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    // Where Debian and its kin keep <asm/types.h>, which clang does not search for this target.
    let multiarch = format!("-I/usr/include/{}-linux-gnu", env::consts::ARCH);
    SkeletonBuilder::new()
        .source("bpf/adapter.bpf.c")
        .clang(env::var_os("CLANG").unwrap_or("clang".into()))
        .clang_args(["-Wall", "-Werror", "-mcpu=v3", &multiarch])
        .build_and_generate(PathBuf::from(env::var("OUT_DIR")?).join("adapter.rs"))
        .map_err(|error| {
            eprintln!("{error:#}");
            "cannot compile the eBPF programs, which needs clang 14 or later and Linux's headers"
                .into()
        })
}
