//! Links `seine-cni` statically: it is copied onto Nodes whose C library we do not know.
//!
//! `-C target-feature=+crt-static` would apply to every binary, and `cargo install --git` reads no
//! `.cargo/config.toml` to get it from. So this passes `-static-pie` for the one binary. rustc still
//! asks for the system's libraries as shared objects, and so the linker is first shown a folder in
//! which each `libNAME.so` is a linker script that names the static archive.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

/// Every library that `std` asks for. One real shared object in the link, even an unused one,
/// makes a binary that crashes as it starts.
const LIBRARIES: [&str; 7] = ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if env::var("CARGO_CFG_TARGET_ENV")? != "gnu" || features.contains("crt-static") {
        return Ok(());
    }
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    for library in LIBRARIES {
        let script = match library {
            // The C library and the compiler's runtime call each other.
            "c" | "gcc_s" => "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)".to_owned(),
            _ => format!("INPUT(-l:lib{library}.a)"),
        };
        fs::write(folder.join(format!("lib{library}.so")), script)?;
    }
    // Our `-L` comes last, and loses if a dependency names the system's folder, as libbpf-sys does
    // for LIBBPF_SYS_LIBRARY_PATH. gcc's `link` spec puts it first; clang ignores the file.
    let folder = folder.display().to_string();
    let escaped = folder.replace('%', "%%").replace(' ', "\\ ");
    let specs = format!("{folder}/static.specs");
    fs::write(&specs, format!("*link:\n+ -L{escaped}\n"))?;
    for argument in [
        "-static-pie",
        &format!("-L{folder}"),
        &format!("-specs={specs}"),
    ] {
        println!("cargo::rustc-link-arg-bin=seine-cni={argument}");
    }
    Ok(())
}
